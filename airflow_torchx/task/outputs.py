"""The outputs that a task pushes as XComs."""

from __future__ import annotations

from typing import Any

from torchx.specs import AppState

from airflow_torchx.client.job import with_logs
from airflow_torchx.models.status import JobStatus
from airflow_torchx.task.job_manager import JobManager


def no_outputs() -> dict[str, Any]:
    """Return every output, for a task that has no job."""
    return {**JobStatus("", AppState.UNSUBMITTED).to_dict(), "handle": None, "attempts": []}


def outputs(jobs: JobManager, log_lines: int) -> dict[str, Any]:
    """Return every output, from the job's last known status."""
    state, job = jobs.state, jobs.state.job
    if not (job and job.handle and job.lineage == state.lineage):
        return {**no_outputs(), "attempts": list(state.attempts)}
    if jobs.status:
        status = with_logs(jobs.client, job.handle, jobs.status)
    else:
        status = JobStatus(job.handle, AppState[job.end_state or "UNKNOWN"], scheduler_id=job.scheduler_id)
    unfinished = [] if job.end_state else [status.attempt()]
    return {**status.to_dict(log_lines), "attempts": [*state.attempts, *unfinished]}
