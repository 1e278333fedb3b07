"""The schedulers. Each of ours is a folder that exports ``ADAPTER``; any other name goes to TorchX's own."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from airflow_torchx.core.cluster import Cluster
    from airflow_torchx.schedulers.adapter import Adapter
    from airflow_torchx.schedulers.backend import Backend

OURS = ("local", "slurm", "lsf", "ray")


def canonical_name(scheduler: str) -> str:
    name = scheduler.strip().lower()
    return "local" if name == "local_cwd" else name


def adapter_type(scheduler: str) -> type[Adapter]:
    """Return the class for one of ``OURS``. Its ``options_type`` reads that scheduler's ``cfg``."""
    return cast("type[Adapter]", import_module(f"{__name__}.{scheduler}").ADAPTER)


def backend_for(cluster: Cluster) -> Backend:
    if cluster.scheduler in OURS:
        return adapter_type(cluster.scheduler)(cluster)
    from airflow_torchx.schedulers.stock import StockBackend

    return StockBackend(cluster)
