"""The ``airflow torchx`` commands."""

from airflow_torchx.cli.parser import commands

__all__ = ["commands"]
