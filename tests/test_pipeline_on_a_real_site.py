"""The pipeline example on Slurm over SSH, behind a file system cache, while a link goes down."""

import os
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.labs import ROOT, wait_until
from tests.labs.slurm import start_slurm

CUT_SECONDS = 60


@pytest.mark.slurm
@pytest.mark.ssh
@pytest.mark.torch
def test_ddp_training_goes_on_after_a_link_was_cut_for_a_minute_between_two_steps(dag_test, tmp_path):
    # Both ranks stop at their first metric, after step 30, until somebody opens this pipe.
    gate = tmp_path / "metrics"
    os.mkfifo(gate)

    def ranks_at_step_30():
        return lab.inside("grep", "-rl", "--include=stdout.log", "^step=30 ", lab.jobs, check=False).count("\n")

    with (
        ThreadPoolExecutor() as pool,
        start_slurm(nodes=2, accounting=False, ssh=True, network=True, cache_s=60) as lab,
    ):
        setup = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH"
        extra = {
            **lab.ssh_connection["extra"],
            "cfg": {"job_root": str(lab.jobs), "exclusive": True, "setup": setup},
            "env": {"TORCHX_METRICS_FILE": str(gate), "OMP_NUM_THREADS": "1"},
        }
        connections = {"torchx_default": {**lab.ssh_connection, "extra": extra}}
        running = pool.submit(dag_test, ROOT / "dags_examples/pipeline.py", connections=connections)
        wait_until(lambda: running.done() or ranks_at_step_30() == 2, "step 30", timeout=400, interval=1)
        with lab.unplugged("n2"):
            reader = os.open(gate, os.O_RDONLY | os.O_NONBLOCK)
            time.sleep(CUT_SECONDS)
            steps_while_cut = os.read(reader, 1 << 16).count(b"\n")
        run = running.result()
        os.close(reader)

    train = run["train"]
    assert (train.state, train.tries, len(train.xcom["attempts"])) == ("success", 1, 1), train.log
    assert steps_while_cut == 2  # Step 31 needs both ranks, so it waited for the link.
    assert train.xcom["result"]["hosts"] == ["n1", "n2"]
    assert all(f"[worker/{rank}] step={step} " in train.log for rank in (0, 1) for step in range(30, 301, 30))
    assert run["publish"].state == "success"
