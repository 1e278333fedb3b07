"""A cluster, by its Airflow connection."""

from airflow_torchx.hooks.torchx import TorchXHook

__all__ = ["TorchXHook"]
