"""Builds all that the tab shows except logs and metrics: from the cluster if it answers, or else from Airflow."""

from asyncio import to_thread
from dataclasses import replace
from typing import Any, NamedTuple

from torchx.specs import AppState

from airflow_torchx._compat.database import read_xcoms
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.status import Attempt, JobStatus, headline
from airflow_torchx.runtime.record import Manifest, failure
from airflow_torchx.ui.access import Authorizer, permitted_manifest
from airflow_torchx.ui.job_view import JobView

#: The XComs that can stand in for the cluster, with their types. A task's own code may have pushed anything.
_XCOMS = {"handle": str, "error": dict, "replicas": list, "job_dir": str, "checkpoint_dir": str, "logs": dict}
_MAX_JOBS = 50


class _JobInfo(NamedTuple):
    status: JobStatus
    manifest: Manifest | None = None
    #: Whether this came from the cluster.
    live: bool = False
    #: Each replica's last lines, for a job that is not ``live``.
    logs: dict[str, str] | None = None


async def overview(authorize: Authorizer, view: JobView, attempt: int | None) -> dict[str, Any]:
    """Return the task's state, a summary of each of its jobs, and the details of the one that ``attempt`` selects."""
    page: dict[str, Any] = {"task_state": view.row.state, "task_finished": view.row.finished, "notice": None}
    if not view.jobs:
        return {**page, "attempt": None, "job": None, "jobs": []}
    index = view.job_index(attempt)
    try:
        live = await _from_cluster(authorize, view, index)
        problem = "The cluster no longer knows this job, or the API server cannot see its folder"
    except TorchXError as error:
        live, problem = {}, f"The cluster cannot be reached: {str(error).rstrip('.')}"
    jobs = [live.get(number) or _from_task_state(job) for number, job in enumerate(view.jobs)]
    if index not in live:
        jobs[index] = _with_xcoms(jobs[index].status, await to_thread(read_xcoms, view.task, _XCOMS))
        latest = view.latest
        if latest and not latest.submitted and latest.handle == view.jobs[index]["handle"] and not view.row.finished:
            problem = "The job is still being submitted"
        page["notice"] = f"{problem}. This page shows what the task's XCom and state hold."
    return {**page, "attempt": index, "job": _details(jobs[index]), "jobs": [_summary(job) for job in jobs]}


async def _from_cluster(authorize: Authorizer, view: JobView, selected: int) -> dict[int, _JobInfo]:
    cache = await to_thread(view.status_cache)
    wanted = {selected, *range(len(view.jobs))[-_MAX_JOBS:]}
    app_ids = {index: app_id for index in wanted if (app_id := view.app_id(index))}
    statuses = await cache.statuses(list(app_ids.values()))
    return {
        index: _JobInfo(statuses[app_id], await permitted_manifest(authorize, view, cache, app_id), live=True)
        for index, app_id in app_ids.items()
        if statuses[app_id].exists
    }


def _from_task_state(job: Attempt) -> _JobInfo:
    error = failure(job["kind"], job["message"] or "", host=job["host"]) if job["kind"] else None
    return _JobInfo(JobStatus(job["handle"], AppState[job["state"]], error=error, scheduler_id=job["scheduler_id"]))


def _with_xcoms(status: JobStatus, xcoms: dict[str, Any]) -> _JobInfo:
    if xcoms.get("handle") != status.handle:  # The XComs describe only the latest job.
        return _JobInfo(status)
    fields = {key: value for key, value in xcoms.items() if value and isinstance(value, _XCOMS[key])}
    logs = fields.pop("logs", None)
    return _JobInfo(replace(status, **fields), logs=logs)


def _summary(job: _JobInfo) -> dict[str, Any]:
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


def _details(job: _JobInfo) -> dict[str, Any]:
    keys = ("reason", "error", "replicas", "restarts", "job_dir", "checkpoint_dir")
    details = {key: getattr(job.status, key) for key in keys}
    return {**_summary(job), **details, "events": (), "live": job.live, "logs": job.logs or {}}
