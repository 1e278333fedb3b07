"""The ``@task.torchx`` decorator, which runs a function as a job."""

from airflow_torchx.decorators.torchx import torchx_task

__all__ = ["torchx_task"]
