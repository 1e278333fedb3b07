"""Jobs as detached processes on one machine."""

from airflow_torchx.schedulers.local.adapter import LocalScheduler

ADAPTER = LocalScheduler
