"""One task in each state that the pages show."""

import sys
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, task

from airflow_torchx.operators import TorchXOperator, TorchXSensor

python = {"entrypoint": "python3", "workspace": "page_job"}
on_slurm = {"torchx_conn_id": "page_cluster", **python}
over_ssh = {"torchx_conn_id": "page_ssh", **python}

WRITE_EVENTS = """
import os, tensorboardX
with tensorboardX.SummaryWriter(os.environ["TORCHX_CHECKPOINT_DIR"]) as writer:
    for step in range(5):
        writer.add_scalar("train/loss", 1 / 2**step, step)
"""

with DAG("training"):
    train = TorchXOperator(
        task_id="train", args=["fit.py"], num_replicas=2, gpu=1, memMB="4G", cfg={"exclusive": True}, **over_ssh
    )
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
    TorchXOperator(task_id="held", args=["fit.py"], cfg={"sbatch_args": ["--begin=now+1day"]}, **on_slurm)
    TorchXOperator(task_id="large", entrypoint="true")
    train >> TorchXOperator(task_id="evaluate", entrypoint="true")

with DAG("endings"):
    TorchXOperator(
        task_id="finished",
        entrypoint="sh",
        args=["-c", 'python3 trial.py --rate 0.1 && echo weights > "$TORCHX_OUTPUT_MODEL"'],
        workspace="page_job",
        outputs={"model": str(Path.home() / "page-model")},
        torchx_conn_id="page_ssh",
    )
    broken = TorchXOperator(task_id="broken", args=["trial.py", "--rate", 99], **python)
    broken >> TorchXOperator(task_id="blocked", entrypoint="true")
    TorchXOperator(task_id="slow", entrypoint="sleep", args=[3600], execution_timeout=timedelta(seconds=20))
    TorchXOperator(
        task_id="moved",
        args=["trial.py", "--rate", 0.1],
        cfg={"sbatch_args": ["--hold"]},
        queue_timeout=5,
        fallbacks=[{"torchx_conn_id": "page_local"}],
        **on_slurm,
    )
    TorchXOperator(task_id="events", entrypoint=sys.executable, args=["-c", WRITE_EVENTS])
    TorchXSensor(task_id="mistyped", handle="slurm://airflow/no-such-job", torchx_conn_id="page_cluster", timeout=5)
    task(task_id="plain")(lambda: None)()

with DAG("sweeps"):
    rates = (0.01, 0.1, 2)
    TorchXOperator.partial(task_id="mapped", **python).expand(args=[["trial.py", "--rate", rate] for rate in rates])
    TorchXOperator(
        task_id="items",
        args=["trial.py", "--rate", "${item.rate}", "--wait-for", "~/page-go"],
        each=[{"rate": rate} for rate in (0.01, 99, 0.1, 0.2, 0.3)],
        allow_failures=1,
        **over_ssh,
    )

with DAG("on_ray"):
    TorchXOperator(task_id="train", torchx_conn_id="page_ray", args=["fit.py"], num_replicas=2, **python)

with DAG("limited"):
    TorchXOperator(task_id="train", **on_slurm)

with DAG("watching"):
    TorchXSensor(task_id="wait", handle="{{ dag_run.conf.handle }}", torchx_conn_id="page_cluster")
