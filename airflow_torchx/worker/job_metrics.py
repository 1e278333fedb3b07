"""Sends figures about jobs through Airflow's own metrics, to StatsD or OpenTelemetry."""

from datetime import timedelta
from typing import Any

from airflow.sdk.observability import stats

from airflow_torchx.models.status import Attempt


class JobMetrics:
    """The metrics of one task instance's jobs on one connection."""

    def __init__(self, ti: Any, conn_id: str | None) -> None:
        names = {"dag_id": ti.dag_id, "task_id": ti.task_id, "conn_id": conn_id or "none"}
        # StatsD's tags are part of the metric's name, and Airflow drops a metric whose name is not plain ASCII.
        self._tags = {tag: stats.normalize_name_for_stats(name, log_warning=False) for tag, name in names.items()}

    def job_ended(self, attempt: Attempt) -> None:
        # The kind is in the name, as plain StatsD has no tags.
        stats.incr(f"torchx.jobs_ended.{attempt['kind'] or attempt['state'].lower()}", tags=self._tags)
        usage = attempt["usage"]
        for name, seconds in (("queue_time", usage["queued_seconds"]), ("run_time", usage["run_seconds"])):
            if seconds is not None:
                stats.timing(f"torchx.{name}", timedelta(seconds=seconds), tags=self._tags)
        if usage["gpu_hours"]:
            stats.incr("torchx.gpu_hours", usage["gpu_hours"], tags=self._tags)  # type: ignore[arg-type]

    def job_resubmitted(self, kind: str) -> None:
        stats.incr(f"torchx.resubmits.{kind}", tags=self._tags)
