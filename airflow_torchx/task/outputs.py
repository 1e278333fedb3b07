"""What a task pushes."""

from __future__ import annotations

from typing import Any

from torchx.specs import AppState

from airflow_torchx.client.job import with_logs
from airflow_torchx.models.status import JobStatus
from airflow_torchx.task.runner import TaskRunner


def no_outputs() -> dict[str, Any]:
    """Return every key, for a task that has no job."""
    return {**JobStatus("", AppState.UNSUBMITTED).to_dict(), "handle": None, "attempts": []}


def outputs(runner: TaskRunner, log_lines: int) -> dict[str, Any]:
    """Return every key, as of the last that was seen of the task's job."""
    ledger, job = runner.ledger, runner.ledger.job
    if not (job and job.handle and job.lineage == ledger.lineage):
        return {**no_outputs(), "attempts": list(ledger.attempts)}
    if runner.status:
        status = with_logs(runner.client, job.handle, runner.status)
    else:
        status = JobStatus(job.handle, AppState[job.ending or "UNKNOWN"], scheduler_id=job.scheduler_id)
    unfinished = [] if job.ending else [status.attempt()]
    return {**status.to_dict(log_lines), "attempts": [*ledger.attempts, *unfinished]}
