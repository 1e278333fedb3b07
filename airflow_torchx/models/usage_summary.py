"""Tells a task's usage in one line, as ``seff`` does, with advice where it is plain."""

from collections.abc import Iterator, Mapping
from typing import Any

from torchx.specs import AppState

from airflow_torchx.models.status import ENDED
from airflow_torchx.models.usage import Usage

#: A shorter run is mostly start-up, and says little about what the job needs.
_ADVICE_SECONDS = 300
#: Below this share of an allocation, it is plainly too large.
_SMALL_SHARE = 0.25


def usage_summary_of(outputs: Mapping[str, Any]) -> str | None:
    """Return the line for a task with these outputs, or None if its job may still be running."""
    if AppState[outputs["state"]] not in ENDED:
        return None
    limits = [attempt.get("allocated_memory_mb") or 0 for attempt in outputs["attempts"]]
    ran_out = any(attempt["kind"] == "out_of_memory" for attempt in outputs["attempts"])
    return usage_summary(outputs["usage"], max(limits, default=None), ran_out=ran_out)


def usage_summary(usage: Usage, memory_limit_mb: int | None = None, *, ran_out: bool = False) -> str | None:
    """Return the line, or None if nothing was measured.

    :param memory_limit_mb: That of the largest replica.
    :param ran_out: Whether a job ran out of memory. The samples may have missed its peak, so no advice rests on that.
    """
    if usage["run_seconds"] is None:
        return None
    is_long_enough = usage["run_seconds"] >= _ADVICE_SECONDS
    advice = _advice(usage, None if ran_out else memory_limit_mb) if is_long_enough else ()
    return ". ".join([f"Usage: {'; '.join(_facts(usage, memory_limit_mb))}", *advice])


def _facts(usage: Usage, limit: int | None) -> Iterator[str]:
    times = {"queued": usage["queued_seconds"], "ran": usage["run_seconds"], "lost": usage["lost_seconds"] or None}
    yield ", ".join(f"{name} {_duration(seconds)}" for name, seconds in times.items() if seconds is not None)
    for name, hours, share in (
        ("CPU", usage["cpu_hours"], usage["cpu_utilization"]),
        ("GPU", usage["gpu_hours"], usage["gpu_utilization"]),
    ):
        if hours:
            yield f"{_amount(hours)} {name} hours" + ("" if share is None else f" at {share:.0%}")
    if peak := usage["peak_memory_mb"]:
        yield f"used {_gigabytes(peak)}{f' of {_gigabytes(limit)}' if limit else ''} GB of memory"
    if peak := usage["peak_gpu_memory_mb"]:
        yield f"{_gigabytes(peak)} GB of GPU memory"
    if usage["cost"] is not None:
        yield f"cost {usage['cost']:,.2f}"


def _advice(usage: Usage, limit: int | None) -> Iterator[str]:
    seconds, peak = usage["run_seconds"] or 0, usage["peak_memory_mb"]
    cpu, gpu = usage["cpu_utilization"], usage["gpu_utilization"]
    if peak and limit and limit > 2048 and peak < limit * _SMALL_SHARE:
        yield "Ask for less memory, and the job may start sooner"
    if peak and limit and peak > limit * 0.95:
        yield "Ask for more memory, as it nearly ran out"
    if gpu is not None and gpu < _SMALL_SHARE:
        yield "The GPUs were mostly idle; check the data loading, or ask for fewer"
    # A job's cores often come with its GPUs, and one core is the least that it can ask for.
    if (
        cpu is not None
        and cpu < _SMALL_SHARE
        and not usage["gpu_hours"]
        and (usage["cpu_hours"] or 0) * 3600 > 2 * seconds
    ):
        yield "The CPUs were mostly idle; ask for fewer"
    if (usage["lost_seconds"] or 0) > seconds * _SMALL_SHARE:
        yield "Save checkpoints more often, to lose less to an interruption"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _gigabytes(megabytes: int) -> str:
    return _amount(megabytes / 1024)


def _amount(value: float) -> str:
    """Return two digits or all whole ones, and never an exponent."""
    return f"{value:,.0f}" if value >= 10 else f"{float(f'{value:.2g}'):f}".rstrip("0").rstrip(".")
