"""Jobs on a Ray cluster, through its dashboard's REST API."""

from airflow_torchx.backends.ray.client import RayClient

CLIENT = RayClient
