"""A role's image, mounts and devices: what its node is to do with them, what cannot be done, and what to say."""

from airflow_torchx.backends.containers.notices import announce
from airflow_torchx.backends.containers.options import ContainerOptions
from airflow_torchx.backends.containers.planning import plan_container

__all__ = ["ContainerOptions", "announce", "plan_container"]
