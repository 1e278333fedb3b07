"""Real 2-node DDP training through every fault of a real Slurm, in one Airflow try."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.labs import wait_until
from tests.labs.slurm import start_slurm

DAG = """
import os
from airflow.sdk import DAG
from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator

common = dict(
    torchx_conn_id="cluster", retries=0, deferrable=True, poll_interval=1, workspace="code",
    cfg={
        "partition": "scavenge", "exclusive": True, "time": "00:05:00", "sbatch_args": "--no-requeue",
        "grace_period": 3,
        # On a busy machine, importing torch is silent for long enough to look like the hang.
        "setup": 'until [ -e "$TORCHX_CHECKPOINT_DIR/../$SLURM_JOB_ID.hangs" ]; do echo tick; sleep 1; done &',
    },
)
ddp = dict(entrypoint="trainer.py", launcher="torchrun", num_replicas=2, **common)
recovery = Recovery(time_limit=3, stalled=2, stall_timeout=10, checkpoint_lead=200)

with DAG("night"):
    TorchXOperator(task_id="calm", **ddp)
    TorchXOperator(task_id="disturbed", args=[os.environ["MARKS"]], recovery=recovery, **ddp)
    TorchXOperator(task_id="buggy", entrypoint="python", args=["-c", "1 / 0"], recovery=recovery, **common)
"""


@pytest.mark.slurm
@pytest.mark.torch
@pytest.mark.timeout(900)
def test_a_run_that_meets_every_fault_ends_with_the_weights_of_a_calm_one(dag_test, tmp_path):
    def host_awaiting(fault):
        mark = tmp_path / fault
        wait_until(lambda: running.done() or (mark.exists() and mark.read_text()), fault, timeout=600)
        assert mark.exists(), running.result()["disturbed"].log
        return mark.read_text()

    with start_slurm(accounting=False, conf="SlurmdTimeout=15") as lab, ThreadPoolExecutor() as pool:
        files = {"code/trainer.py": Path(__file__).with_name("trainer.py").read_text()}
        env = {**lab.env, "MARKS": str(tmp_path)}
        running = pool.submit(dag_test, DAG, files=files, connections={"cluster": lab.connection}, env=env)
        host_awaiting("preemption")
        lab.run("sbatch", "-purgent", "-N3", "--exclusive", "-o/dev/null", "--wrap=true")
        crashed = host_awaiting("crash")
        with lab.stopped(crashed):
            host_awaiting("hang")
        run = running.result()

    disturbed, buggy = run["disturbed"], run["buggy"]
    assert (disturbed.state, disturbed.tries) == ("success", 1), disturbed.log
    assert disturbed.xcom["result"] == run["calm"].xcom["result"]
    assert len(disturbed.xcom["result"]) == 64
    kinds = {attempt["kind"] for attempt in disturbed.xcom["attempts"]}
    assert kinds == {"preempted", "node_failure", "stalled", "time_limit", None}
    assert crashed not in [replica["host"] for replica in disturbed.xcom["replicas"]]
    assert re.search(r"in meet|meet \(trainer.py", disturbed.log)  # The hang's stack, by Python or by py-spy.
    assert "resuming at step 43" in disturbed.log  # Saved on the signal, between two regular checkpoints.
    assert (buggy.state, [attempt["kind"] for attempt in buggy.xcom["attempts"]]) == ("failed", ["application"])
