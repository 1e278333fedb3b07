"""Mapped tasks with no retries, for a QOS that takes only a few jobs at a time. Each marks its run."""

import json
from pathlib import Path

from airflow.sdk import DAG

from airflow_torchx.operators import TorchXOperator

PLAN = json.loads(Path(__file__).with_suffix(".json").read_text())

with DAG("capped", max_active_tasks=PLAN["tasks"]):
    TorchXOperator.partial(
        task_id="trial", torchx_conn_id="cluster", entrypoint="sh", cfg={"qos": "capped"}, retries=0
    ).expand_kwargs(
        [
            {"args": ["-c", f"echo {n} >>{PLAN['marks']}; sleep {PLAN['seconds']}"], "deferrable": n % 4 > 0}
            for n in range(PLAN["tasks"])
        ]
    )
