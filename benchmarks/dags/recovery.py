"""One training run, healed by `Recovery` or by Airflow's retries."""

import json
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG

from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator

PLAN = json.loads(Path(__file__).with_suffix(".json").read_text())
HEALING = {"recovery": Recovery(stalled=3, stall_timeout=PLAN["stall_timeout"])}
RETRYING = {"retries": 9, "retry_delay": timedelta(0), "execution_timeout": timedelta(seconds=PLAN["timeout"])}

for rival, more in {"blocking": HEALING, "deferred": {**HEALING, "deferrable": True}, "retries": RETRYING}.items():
    with DAG(rival):
        TorchXOperator(
            task_id="train",
            torchx_conn_id="cluster",
            entrypoint="python3",
            args=[f"{PLAN['folder']}/recovery_trainer.py", f"{PLAN['folder']}/{rival}", PLAN["steps"]],
            num_replicas=2,
            cfg={"partition": "scavenge", "exclusive": True, "sbatch_args": "--no-requeue", "grace_period": 2},
            poll_interval=PLAN["poll"],
            **more,
        )

with DAG("warm_up"):
    TorchXOperator(task_id="nap", torchx_conn_id="cluster", entrypoint="sleep", args=[5], deferrable=True)
