"""Adds up a period's jobs by task and by day."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import date, datetime, timedelta, timezone
from typing import Any, TypedDict

import pendulum

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import parsers
from airflow_torchx.models.usage import total
from airflow_torchx.report.jobs import Job, jobs_since


class Report(TypedDict):
    """Plain JSON. Each task, each day and the total have the keys of ``figures``."""

    since: str
    until: str
    #: How many task states could not be read, and are left out.
    unreadable: int
    tasks: list[dict[str, Any]]
    days: list[dict[str, Any]]
    total: dict[str, Any]


def parse_since(text: str, name: str = "--since") -> datetime:
    """Read an age such as ``7d``, or a date or time, which is in UTC unless it names its offset."""
    try:
        if re.match(r"\d{4}-\d\d", text.strip()):
            moment = pendulum.parse(text.strip())
            if not isinstance(moment, datetime):
                raise ValueError
            return moment.astimezone(timezone.utc)
        return datetime.now(timezone.utc) - timedelta(seconds=parsers.parse(name, text, parsers.age))
    except (ValueError, OverflowError):
        raise InvalidJob(f"{name}={text!r} is not an age or a date; write, say, 7d or 2026-01-31") from None


def build_report(since: datetime, dag_ids: Collection[str] | None = None) -> Report:
    """Return the report on the jobs that ended since then, or have yet to. ``dag_ids`` limits it to those DAGs."""
    jobs, unreadable = jobs_since(since, dag_ids)
    by_task: dict[tuple[str, str], list[Job]] = defaultdict(list)
    by_day: dict[date, list[Job]] = defaultdict(list)
    for job in jobs:
        by_task[job.task.dag_id, job.task.task_id].append(job)
        by_day[datetime.fromtimestamp(job.time, timezone.utc).date()].append(job)
    tasks = [{"dag_id": dag, "task_id": task, **figures(own)} for (dag, task), own in sorted(by_task.items())]
    return Report(
        since=since.isoformat(timespec="seconds"),
        until=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        unreadable=unreadable,
        tasks=sorted(tasks, key=lambda row: (row["gpu_hours"] or 0, row["cpu_hours"] or 0), reverse=True),
        days=[{"day": day.isoformat(), **figures(own)} for day, own in sorted(by_day.items())],
        total=figures(jobs),
    )


def figures(jobs: Sequence[Job]) -> dict[str, Any]:
    """Add up these jobs. A figure that none of them has is None."""
    usages = [job.usage for job in jobs if job.usage and job.is_measured]
    usage, failed = total(usages), [job for job in jobs if job.kind]
    seconds = (usage["queued_seconds"] or 0) + (usage["run_seconds"] or 0)

    def share(part: float | None) -> float | None:
        return round(part / seconds, 4) if seconds and part is not None else None

    lost_gpu_hours = sum(
        (each["gpu_hours"] or 0) * (each["lost_seconds"] or 0) / each["run_seconds"]
        for each in usages
        if each["run_seconds"]
    )
    return {
        "runs": len({job.task for job in jobs}),
        "jobs": len(jobs),
        "unmeasured_jobs": len(jobs) - len(usages),
        "cpu_hours": usage["cpu_hours"],
        "gpu_hours": usage["gpu_hours"],
        "lost_gpu_hours": round(lost_gpu_hours, 8) if usages else None,
        "gpu_utilization": usage["gpu_utilization"],
        "cost": usage["cost"],
        "queued_seconds": usage["queued_seconds"],
        "run_seconds": usage["run_seconds"],
        "lost_seconds": usage["lost_seconds"],
        "queued_share": share(usage["queued_seconds"]),
        "lost_share": share(usage["lost_seconds"]),
        "failures": len(failed),
        "failures_by_kind": _most_common(job.kind for job in failed),
        "failures_by_host": _most_common(job.host for job in failed),
    }


def _most_common(names: Iterable[str | None]) -> dict[str, int]:
    return dict(Counter(sorted(filter(None, names))).most_common())
