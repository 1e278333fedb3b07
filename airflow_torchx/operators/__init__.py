"""Running a job from a task, and waiting for one."""

from airflow_torchx.operators.torchx import TorchXOperator
from airflow_torchx.sensors import TorchXSensor

__all__ = ["TorchXOperator", "TorchXSensor"]
