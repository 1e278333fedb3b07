"""All that the page shows but logs and metrics: from the cluster if it answers, else from what Airflow holds."""

from __future__ import annotations

from asyncio import to_thread
from typing import Any, NamedTuple

from torchx.specs import AppState

from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.status import Attempt, JobStatus, headline
from airflow_torchx.runtime.record import Failure, Manifest, failure
from airflow_torchx.ui.access import Viewer, permitted_manifest
from airflow_torchx.ui.job_view import JobView
from airflow_torchx.worker.lookup import pushed

_XCOMS = ("handle", "error", "replicas", "job_dir", "checkpoint_dir", "logs")
_MOST_JOBS = 50


class _Known(NamedTuple):
    status: JobStatus
    manifest: Manifest | None = None
    live: bool = False
    #: Each replica's last lines, for a job that is not ``live``.
    logs: dict[str, str] | None = None


async def overview(viewer: Viewer, seen: JobView, attempt: int | None) -> dict[str, Any]:
    page: dict[str, Any] = {"task_state": seen.row.state, "task_finished": seen.row.finished}
    page.update(notice=None, attempt=None, job=None, jobs=[])
    if not seen.jobs:
        return page
    index = seen.chosen(attempt)
    try:
        live = await _ask_cluster(viewer, seen, index)
        problem = "The cluster no longer knows this job, or the API server cannot see its folder"
    except TorchXError as error:
        live, problem = {}, f"The cluster cannot be reached: {str(error).rstrip('.')}"
    known = [live.get(number) or _Known(_recalled(job)) for number, job in enumerate(seen.jobs)]
    if index not in live:
        known[index] = _with_xcom(known[index].status, await to_thread(pushed, seen.task, _XCOMS))
        entry = seen.row.ledger.job if seen.row.ledger else None
        if entry and not entry.submitted and entry.handle == seen.jobs[index]["handle"] and not seen.row.finished:
            problem = "The job is still being submitted"
        page["notice"] = f"{problem}. This page shows what the task's XCom and state hold."
    return {**page, "attempt": index, "job": _in_full(known[index]), "jobs": [_in_brief(job) for job in known]}


async def _ask_cluster(viewer: Viewer, seen: JobView, chosen: int) -> dict[int, _Known]:
    board = await to_thread(seen.board)
    wanted = {chosen, *range(len(seen.jobs))[-_MOST_JOBS:]}
    app_ids = {index: app_id for index in wanted if (app_id := seen.app_id(index))}
    statuses = await board.statuses(list(app_ids.values()))
    return {
        index: _Known(statuses[app_id], await permitted_manifest(viewer, seen, board, app_id), live=True)
        for index, app_id in app_ids.items()
        if statuses[app_id].exists
    }


def _recalled(job: Attempt) -> JobStatus:
    error = failure(job["kind"], job["message"] or "", host=job["host"]) if job["kind"] else None
    return JobStatus(job["handle"], AppState[job["state"]], error=error, scheduler_id=job["scheduler_id"])


def _with_xcom(status: JobStatus, xcom: dict[str, Any]) -> _Known:
    def held(key: str, kind: type) -> Any:
        """XCom speaks of the latest job only."""
        return xcom[key] if xcom.get("handle") == status.handle and isinstance(xcom.get(key), kind) else None

    error: Failure | None = held("error", dict) or status.error
    fuller = JobStatus(
        status.handle,
        status.state,
        error=error,
        replicas=held("replicas", list) or (),
        scheduler_id=status.scheduler_id,
        job_dir=held("job_dir", str),
        checkpoint_dir=held("checkpoint_dir", str),
    )
    return _Known(fuller, logs=held("logs", dict))


def _in_brief(job: _Known) -> dict[str, Any]:
    status, manifest = job.status, job.manifest
    return {
        "handle": status.handle,
        "scheduler_id": status.scheduler_id,
        "state": status.state.name,
        "ended": status.ended,
        "headline": headline(status.error) if status.error else None,
        "events": status.events,
        "created": manifest["created"] if manifest else None,
        "try_number": manifest["labels"].get("try_number") if manifest else None,
    }


def _in_full(job: _Known) -> dict[str, Any]:
    keys = ("reason", "error", "replicas", "restarts", "job_dir", "checkpoint_dir")
    details = {key: getattr(job.status, key) for key in keys}
    return {**_in_brief(job), **details, "events": (), "live": job.live, "logs": job.logs or {}}
