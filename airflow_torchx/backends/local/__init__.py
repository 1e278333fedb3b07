"""Jobs as detached processes on one machine."""

from airflow_torchx.backends.local.adapter import LocalScheduler

ADAPTER = LocalScheduler
