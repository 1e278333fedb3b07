"""Watching a job from the triggerer."""

from airflow_torchx.triggers.torchx import TorchXTrigger

__all__ = ["TorchXTrigger"]
