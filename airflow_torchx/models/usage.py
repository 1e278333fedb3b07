"""What a job used, from its record, and what several jobs used together. These functions are pure."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, cast

from airflow_torchx.runtime.record import RunUsage

#: The kinds of failure that cut a job off, so that its work since the last checkpoint must be done again.
INTERRUPTIONS = ("preempted", "node_failure", "lost", "time_limit", "stalled", "transient", "out_of_memory")


class Usage(TypedDict):
    """The XCom ``usage``. None was not measured."""

    queued_seconds: float | None
    run_seconds: float | None
    lost_seconds: float | None
    #: Of what was allocated, used or not.
    cpu_hours: float | None
    gpu_hours: float | None
    #: Of the largest replica.
    peak_memory_mb: int | None
    #: The share of the allocation that was used, where 1 is all of it.
    cpu_utilization: float | None
    gpu_utilization: float | None
    #: Of the fullest GPU.
    peak_gpu_memory_mb: int | None
    cost: float | None


def unmeasured() -> Usage:
    return cast(Usage, dict.fromkeys(Usage.__annotations__))


def usage_of(runs: Sequence[RunUsage], kind: str | None, prices: Mapping[str, float]) -> Usage:
    """Return the usage of a job that ended with this kind of failure, if any. Each run but the last was requeued."""
    last_lost = kind in INTERRUPTIONS
    return total([_of_run(run, last_lost or run is not runs[-1], prices) for run in runs])


def never_started(queued_seconds: float, prices: Mapping[str, float]) -> Usage:
    usage = unmeasured()
    usage["queued_seconds"], usage["cost"] = round(max(queued_seconds, 0), 2), 0.0 if prices else None
    usage["run_seconds"] = usage["lost_seconds"] = usage["cpu_hours"] = usage["gpu_hours"] = 0.0
    return usage


def total(usages: Iterable[Usage | None]) -> Usage:
    """Add up several jobs. A figure covers the jobs that have it, and is None if none does."""
    known = cast(list[Mapping[str, Any]], [usage for usage in usages if usage])

    def over(combine: Callable[[list[Any]], Any], key: str) -> Any:
        values = [usage[key] for usage in known if usage[key] is not None]
        return round(combine(values), 8) if values else None

    def mean(key: str, weight: str) -> float | None:
        pairs = [(usage[key], usage[weight]) for usage in known if usage[key] is not None and usage[weight]]
        return round(sum(value * hours for value, hours in pairs) / sum(h for _, h in pairs), 4) if pairs else None

    return Usage(
        queued_seconds=over(sum, "queued_seconds"),
        run_seconds=over(sum, "run_seconds"),
        lost_seconds=over(sum, "lost_seconds"),
        cpu_hours=over(sum, "cpu_hours"),
        gpu_hours=over(sum, "gpu_hours"),
        peak_memory_mb=over(max, "peak_memory_mb"),
        cpu_utilization=mean("cpu_utilization", "cpu_hours"),
        gpu_utilization=mean("gpu_utilization", "gpu_hours"),
        peak_gpu_memory_mb=over(max, "peak_gpu_memory_mb"),
        cost=over(sum, "cost"),
    )


def _of_run(run: RunUsage, was_interrupted: bool, prices: Mapping[str, float]) -> Usage:
    cpu_hours, gpu_hours = (count * run["seconds"] / 3600 for count in (run["cpus"], run["gpus"]))
    used = run["cpu_seconds"]
    return Usage(
        queued_seconds=run["queued_seconds"],
        run_seconds=run["seconds"],
        lost_seconds=run["unsaved_seconds"] if was_interrupted else 0.0,
        cpu_hours=cpu_hours,
        gpu_hours=gpu_hours,
        peak_memory_mb=run["peak_memory_mb"],
        cpu_utilization=used / 3600 / cpu_hours if used is not None and cpu_hours else None,
        gpu_utilization=run["gpu_utilization"],
        peak_gpu_memory_mb=run["peak_gpu_memory_mb"],
        cost=cpu_hours * prices.get("cpu_hour", 0) + gpu_hours * prices.get("gpu_hour", 0) if prices else None,
    )
