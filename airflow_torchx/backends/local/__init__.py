"""Jobs as detached processes on one machine."""

from airflow_torchx.backends.local.client import LocalClient

CLIENT = LocalClient
