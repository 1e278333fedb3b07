"""
### A nightly run that needs nobody awake

- The cluster's faults are met by `recovery`: the job is submitted again and resumes from its checkpoint.
- What is left, such as a long outage, is met by Airflow's retries, which adopt the job if it still runs.
- A bug would only fail again, so `retry_policy` ends the task at once.
"""

import pendulum
from airflow.sdk import DAG, ExceptionRetryPolicy, RetryAction, RetryRule

from airflow_torchx import Recovery
from airflow_torchx.exceptions import ApplicationFailed, OutOfMemory
from airflow_torchx.operators import TorchXOperator

with DAG(
    "torchx_nightly",
    schedule="0 2 * * *",
    start_date=pendulum.datetime(2025, 1, 1),
    max_active_runs=1,
    is_paused_upon_creation=True,
    params={"epochs": 200},
    doc_md=__doc__,
):
    TorchXOperator(
        task_id="train",
        entrypoint="python3",
        args=["train.py", "--epochs", "{{ params.epochs }}"],
        workspace="trainer",
        cfg={"time": pendulum.duration(hours=4)},
        recovery=Recovery(
            preempted=10, node_failure=3, time_limit=2, stalled=1, stall_timeout=pendulum.duration(minutes=15)
        ),
        retries=2,
        retry_delay=pendulum.duration(minutes=10),
        retry_policy=ExceptionRetryPolicy([RetryRule([ApplicationFailed, OutOfMemory], RetryAction.FAIL)]),
        execution_timeout=pendulum.duration(hours=20),
        deferrable=True,
    )
