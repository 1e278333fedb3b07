"""Validating a role's image, mounts and devices, and planning its container."""

from airflow_torchx.backends.containers.options import ContainerOptions
from airflow_torchx.backends.containers.planning import plan_container, warn_of_unused

__all__ = ["ContainerOptions", "plan_container", "warn_of_unused"]
