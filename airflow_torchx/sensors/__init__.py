"""Waiting for a job that is on the cluster already."""

from airflow_torchx.sensors.torchx import TorchXSensor

__all__ = ["TorchXSensor"]
