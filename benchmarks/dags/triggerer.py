"""One deferred task, whose job stays in the queue."""

from airflow.sdk import DAG

from airflow_torchx.operators import TorchXOperator

with DAG("waiting"):
    TorchXOperator(
        task_id="job",
        torchx_conn_id="cluster",
        entrypoint="true",
        cfg={"sbatch_args": "--begin=now+1days"},
        deferrable=True,
    )
