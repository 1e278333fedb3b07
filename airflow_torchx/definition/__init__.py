"""From what a task and its connection say to the ``Cluster`` and the ``JobSpec`` that a scheduler takes."""

from airflow_torchx.definition.build import build_job
from airflow_torchx.definition.cluster import resolve_cluster
from airflow_torchx.definition.connection import ConnectionFields
from airflow_torchx.definition.params import JobParams

__all__ = ["ConnectionFields", "JobParams", "build_job", "resolve_cluster"]
