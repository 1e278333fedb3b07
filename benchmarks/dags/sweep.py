"""The same trials as one task with `each`, and as mapped tasks."""

import json
from pathlib import Path

from airflow.sdk import DAG

from airflow_torchx.operators import TorchXOperator

PLAN = json.loads(Path(__file__).with_suffix(".json").read_text())
TRIAL = {
    "task_id": "trials",
    "torchx_conn_id": "cluster",
    "cfg": {"partition": PLAN["partition"]},
    "entrypoint": "sleep",
    "cpu": 1,
    "memMB": 100,
}

with DAG("each"):
    TorchXOperator(**TRIAL, args=["${item}"], each=[1] * PLAN["trials"], num_replicas=PLAN["slots"])

with DAG("mapped"):
    TorchXOperator.partial(**TRIAL).expand(args=[[1]] * PLAN["trials"])
