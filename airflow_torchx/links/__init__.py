"""The link from a task to its job."""

from airflow_torchx.links.job import TorchXJobLink

__all__ = ["TorchXJobLink"]
