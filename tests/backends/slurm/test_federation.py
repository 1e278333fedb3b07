"""A job that a federation starts on another cluster than the one it was submitted to."""

import pytest
from torchx.specs import AppState

from tests.bare import client, shell, submit, wait_for_line, wait_for_state
from tests.labs.slurm_federation import start_federation

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_a_job_on_a_sibling_is_followed_and_cancelled():
    with start_federation() as lab, lab.activated():
        lab.run("scontrol", "update", "partition=main", "state=down")
        cluster = client("slurm", grace_period=2)
        short, long = (submit(cluster, shell(f"echo on $SLURM_CLUSTER_NAME; sleep {n}")) for n in (0, 600))
        wait_for_line(long, "on sibling")
        wait_for_state(long, "RUNNING")
        long.cancel()
        assert long.status().state == AppState.CANCELLED
        assert (short.wait(120).state, list(short.logs())) == (AppState.SUCCEEDED, ["on sibling"])
        assert lab.queue("--federation") == []
