"""Endings that a job's record does not explain, on a real Slurm."""

import json
from pathlib import Path

from tests.bare import client, shell, submit, wait_for_line
from tests.labs.slurm import start_slurm


def test_the_node_that_slurm_gave_up_is_blamed_and_not_the_leaders():
    with start_slurm(nodes=2, accounting=False) as lab, lab.activated():
        spread = client("slurm", sbatch_args=["--nodes=2", "--ntasks-per-node=1", "--no-requeue"])
        job = submit(spread, shell("trap '' TERM; echo ready; while :; do sleep 1; done", replicas=2))
        for replica in (0, 1):
            wait_for_line(job, "ready", replica=replica)
        path = Path(job.status().job_dir, "status.json")
        before = path.read_text()
        lab.run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
        job.wait(180)
        path.write_text(before)  # As a leader leaves it that is killed before it notices anything.
        error = job.status().error
    assert (json.loads(before)["host"], error["kind"], error["host"]) == ("n1", "node_failure", "n2")
