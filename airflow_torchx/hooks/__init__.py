"""The hook, which reaches a cluster through an Airflow connection."""

from airflow_torchx.hooks.torchx import TorchXHook

__all__ = ["TorchXHook"]
