"""Run TorchX jobs on Slurm, LSF or Ray from Airflow, and trust the outcome."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_torchx.client.job import Job
    from airflow_torchx.models.recovery import Recovery
    from airflow_torchx.models.status import JobStatus

__all__ = ["Job", "JobStatus", "Recovery"]
__version__ = "0.1.0"

_MODULES = {"Job": "client.job", "JobStatus": "models.status", "Recovery": "models.recovery"}


def __getattr__(name: str) -> Any:
    # Airflow imports this package in every process to read the provider's info, so it must cost nothing.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
