"""Run TorchX jobs on Slurm, LSF or Ray from Airflow, and trust the outcome."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_torchx.models.recovery import Recovery

__all__ = ["Recovery"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Airflow imports this package in every process to read the provider's info, so it must cost nothing.
    if name == "Recovery":
        from airflow_torchx.models.recovery import Recovery

        return Recovery
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
