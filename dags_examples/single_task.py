"""
### One job, every day

The smallest useful DAG. Like every example, it runs on the connection `torchx_default`, or on this machine if there
is none. `workspace` sends the `trainer` folder with the job, so the cluster needs only Python.
"""

import pendulum
from airflow.sdk import DAG

from airflow_torchx.operators import TorchXOperator

with DAG(
    "torchx_single_task",
    schedule="@daily",
    start_date=pendulum.datetime(2025, 1, 1),
    is_paused_upon_creation=True,
    doc_md=__doc__,
):
    TorchXOperator(task_id="train", entrypoint="python3", args=["train.py"], workspace="trainer", cpu=1, memMB="512M")
