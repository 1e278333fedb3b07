"""One task in each state that the page shows."""

from airflow.sdk import DAG

from airflow_torchx.operators import TorchXOperator, TorchXSensor

on_slurm = {"torchx_conn_id": "page_cluster", "entrypoint": "python3", "workspace": "page_job"}

with DAG("training"):
    train = TorchXOperator(task_id="train", args=["fit.py"], num_replicas=2, cfg={"exclusive": True}, **on_slurm)
    TorchXOperator(
        task_id="crash",
        args=["fit.py", "--crash"],
        num_replicas=2,
        max_restarts=1,
        retries=1,
        retry_delay=0,
        secret_env={"WANDB_KEY": "hunter2-hunter2"},
        cfg={"job_root": "~/page-jobs"},
        **on_slurm,
    )
    TorchXOperator(task_id="held", args=["fit.py"], cfg={"sbatch_args": ["--hold"]}, **on_slurm)
    TorchXOperator(task_id="vanished", scheduler="local", entrypoint="sh", args=["-c", "echo last words; exit 3"])
    train >> TorchXOperator(task_id="evaluate", entrypoint="true")
    TorchXOperator.partial(task_id="sweep", scheduler="local", entrypoint="echo").expand(args=[["first"], ["second"]])

with DAG("watching"):
    TorchXSensor(task_id="wait", handle="{{ dag_run.conf.handle }}", scheduler="local")
