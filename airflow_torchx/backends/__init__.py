"""The schedulers. Each of ours is a folder that exports ``ADAPTER``; any other name goes to TorchX's own."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from airflow_torchx.backends.adapter import Adapter
    from airflow_torchx.backends.client import ClusterClient
    from airflow_torchx.models.cluster import Cluster

NATIVE_SCHEDULERS = ("local", "slurm", "lsf", "ray")


def canonical_name(scheduler: str) -> str:
    name = scheduler.strip().lower()
    return "local" if name == "local_cwd" else name


def adapter_type(scheduler: str) -> type[Adapter]:
    """Return the class for one of ``NATIVE_SCHEDULERS``. Its ``options_type`` reads that scheduler's ``cfg``."""
    return cast("type[Adapter]", import_module(f"{__name__}.{scheduler}").ADAPTER)


def client_for(cluster: Cluster) -> ClusterClient:
    if cluster.scheduler in NATIVE_SCHEDULERS:
        return adapter_type(cluster.scheduler)(cluster)
    from airflow_torchx.backends.torchx import TorchXClient

    return TorchXClient(cluster)
