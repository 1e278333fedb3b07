"""A user's own signal, on a cluster that signals only its tasks, as one with cgroups does."""

import pytest
from torchx.specs import AppState

from tests.bare import client, shell, submit, wait_for_line
from tests.labs.slurm import start_slurm

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_a_signal_for_the_jobs_steps_reaches_each_program():
    with start_slurm(nodes=1, accounting=False, conf="ProctrackType=proctrack/pgid") as lab, lab.activated():
        job = submit(client("slurm"), shell("trap 'echo heard; exit' USR1; echo ready; sleep 600 & wait", replicas=2))
        for replica in range(2):
            wait_for_line(job, "ready", replica=replica)
        lab.run("scancel", "--signal=USR1", job.status().scheduler_id)
        assert job.wait(60).state == AppState.SUCCEEDED
        assert [list(job.logs(replica=replica)) for replica in range(2)] == [["ready", "heard"]] * 2
