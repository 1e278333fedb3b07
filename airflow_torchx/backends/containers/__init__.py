"""Validating a role's image, mounts and devices, and planning its container."""

from airflow_torchx.backends.containers.options import ContainerOptions
from airflow_torchx.backends.containers.planning import announce, plan_container

__all__ = ["ContainerOptions", "announce", "plan_container"]
