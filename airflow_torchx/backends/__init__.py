"""The schedulers. Each of ours is a folder that exports its ``CLIENT``; any other name goes to TorchX's own."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from airflow_torchx.backends.base import SchedulerClient

NATIVE_SCHEDULERS = ("local", "slurm", "lsf", "ray")


def canonical_name(scheduler: str) -> str:
    name = scheduler.strip().lower()
    return "local" if name == "local_cwd" else name


def scheduler_client_type(scheduler: str) -> type[SchedulerClient[Any]]:
    """Return the client class of one of ``NATIVE_SCHEDULERS``. Its ``options_type`` reads that scheduler's ``cfg``."""
    return cast("type[SchedulerClient[Any]]", import_module(f"{__name__}.{scheduler}").CLIENT)
