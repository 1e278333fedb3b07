"""Turns a task's params and its connection into the ``JobSpec`` and the ``Cluster`` that a scheduler takes."""

from airflow_torchx.spec.build import build_spec
from airflow_torchx.spec.cluster import resolve_cluster
from airflow_torchx.spec.connection import ConnectionFields
from airflow_torchx.spec.params import JobParams

__all__ = ["ConnectionFields", "JobParams", "build_spec", "resolve_cluster"]
