"""From what a task and its connection say to the ``Cluster`` and the ``JobSpec`` that a scheduler takes."""

from airflow_torchx.spec.build import build_job
from airflow_torchx.spec.cluster import resolve_cluster
from airflow_torchx.spec.connection import ConnectionFields
from airflow_torchx.spec.params import JobParams

__all__ = ["ConnectionFields", "JobParams", "build_job", "resolve_cluster"]
