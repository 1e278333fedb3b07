"""Endings that a job's record does not explain, on a real Slurm."""

import json
from pathlib import Path

from tests.bare import client, finish, shell, submit, wait_for_line
from tests.labs import wait_until
from tests.labs.slurm import start_slurm


def test_the_node_that_slurm_gave_up_is_blamed_and_not_the_leaders():
    with start_slurm(nodes=2, accounting=False, conf="ReturnToService=0") as lab, lab.activated():
        spread = client("slurm", sbatch_args=["--nodes=2", "--ntasks-per-node=1", "--no-requeue"])
        job = submit(spread, shell("trap '' TERM; echo ready; while :; do sleep 1; done", replicas=2))
        for replica in (0, 1):
            wait_for_line(job, "ready", replica=replica)
        path = Path(job.status().job_dir, "status.json")
        wait_until(lambda: all(each["host"] for each in json.loads(path.read_text())["replicas"]), "both hosts")
        before = path.read_text()
        lab.run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
        job.wait(180)
        path.write_text(before)  # As a leader leaves it that is killed before it notices anything.
        error = job.status().error
    assert (json.loads(before)["host"], error["kind"], error["host"]) == ("n1", "node_failure", "n2")


def test_a_failure_that_never_reached_the_record_is_the_programs(slurm, monkeypatch):
    monkeypatch.setattr("airflow_torchx.models.verdict.CONFIRM_SECONDS", 1)
    job, status = finish(client("slurm"), shell("exit 3"))
    path = Path(status.job_dir, "status.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "ended": False, "error": None}))
    error = job.wait(60).error
    assert (error["kind"], error["exit_code"]) == ("application", 3)
