"""Builds all that the tab shows except logs and plots: from the cluster if it answers, or else from Airflow."""

import json
from asyncio import to_thread
from dataclasses import replace
from typing import Any, NamedTuple

from torchx.specs import AppState

from airflow_torchx._compat.auth import Viewer
from airflow_torchx._compat.database import read_xcoms
from airflow_torchx.backends import NATIVE_SCHEDULERS
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.status import ENDED, Attempt, JobStatus, headline
from airflow_torchx.models.usage import total, unmeasured
from airflow_torchx.runtime.record import Failure, Manifest, failure
from airflow_torchx.runtime.text import storable
from airflow_torchx.task.decisions import OUT_OF_TIME
from airflow_torchx.ui.access import permitted_manifests
from airflow_torchx.ui.job_view import JobView

#: The XComs that can stand in for the cluster, with their types. A task's own code may have pushed anything.
_XCOMS = {"error": dict, "replicas": list, "job_dir": str, "checkpoint_dir": str, "logs": dict, "result": object}
_MAX_JOBS = 50
_LONGEST_RESULT = 10_000
_FALLBACK = "Below is what XCom holds."


class _JobInfo(NamedTuple):
    status: JobStatus
    manifest: Manifest | None = None
    #: Whether this came from the cluster.
    live: bool = False
    #: Each replica's last lines, for a job that is not ``live``.
    logs: dict[str, str] | None = None


async def overview(viewer: Viewer, view: JobView, attempt: int | None) -> dict[str, Any]:
    """Return the task's state, a summary of each of its jobs, and the details of the one that ``attempt`` selects."""
    page: dict[str, Any] = {"task": _task(view), "notice": None, "attempt": None, "job": None, "jobs": []}
    if not view.jobs:
        return {**page, "refusal": await to_thread(_refusal, view)}
    index = view.job_index(attempt)
    live, problem = ({}, None) if view.refusal(index) else await _from_cluster(viewer, view, index)
    jobs = [live.get(number) or _from_task_state(view, number) for number in range(len(view.jobs))]
    if problem:
        jobs[index] = await to_thread(_with_xcoms, view, _from_task_state(view, index).status)
        page["notice"] = f"{problem}. {_FALLBACK}"
    return {
        **page,
        "attempt": index,
        "job": {**_details(view, index, jobs[index]), **await to_thread(_outcome, viewer, view, jobs[index].status)},
        "jobs": [_summary(view, number, job) for number, job in enumerate(jobs)],
        "usage": total(job.status.usage for job in jobs),
    }


def _task(view: JobView) -> dict[str, Any]:
    return {
        "state": view.row.state,
        "finished": view.row.finished,
        "has_run": bool(view.row.counters.get("try_number")),
        "operator": view.row.operator,
        "cleared": view.is_cleared,
        "only_watches": view.only_watches,
        "mapped": view.task.map_index >= 0,
    }


def _refusal(view: JobView) -> str | None:
    """Return why a failed task submitted no job, if its XCom tells."""
    error = read_xcoms(view.task, ["error"]).get("error") if view.row.state == "failed" else None
    return str(error.get("message")) if isinstance(error, dict) else None


async def _from_cluster(viewer: Viewer, view: JobView, selected: int) -> tuple[dict[int, _JobInfo], str | None]:
    """Return what the selected job's cluster knows of the task's jobs, and why it cannot show that job, if so."""
    try:
        cache, app_id = await to_thread(view.locate, selected)
        wanted = {selected, *(index for index in range(len(view.jobs))[-_MAX_JOBS:] if not view.refusal(index))}
        app_ids = {index: view.app_id(index) for index in wanted if view.cluster(index) == view.cluster(selected)}
        statuses = await cache.statuses(list(app_ids.values()))
        known = [each for each, status in statuses.items() if status.exists]
        manifests = await permitted_manifests(viewer, view.task.dag_id, cache, known)
        live = {
            index: _JobInfo(_as_the_task_saw_it(statuses[each], view.jobs[index]), manifests.get(each), live=True)
            for index, each in app_ids.items()
            if each in known
        }
        if selected not in live:
            return live, _why_unknown(view, selected)
        if _left_files(view, selected, live[selected]) and not await cache.has_folder(app_id):
            return live, "The job's folder is gone from the cluster, or the API server cannot read it"
        return live, None
    except TorchXError as error:
        return {}, f"The cluster cannot be reached: {str(error).rstrip('.')}"


def _left_files(view: JobView, index: int, job: _JobInfo) -> bool:
    """Return whether the job ran under our runtime and has ended, so that its folder should hold its output."""
    status, cluster = job.status, view.cluster(index)
    ended = status.ended or AppState[view.jobs[index]["state"]] in ENDED
    never_started = status.replicas and not any(replica["host"] for replica in status.replicas)
    is_ours = cluster and cluster.scheduler in NATIVE_SCHEDULERS and (job.manifest or not view.only_watches)
    return bool(ended and is_ours and not never_started)


def _why_unknown(view: JobView, index: int) -> str:
    latest = view.latest
    if latest and not latest.submitted and latest.handle == view.jobs[index]["handle"]:
        return "The job was never submitted" if view.row.finished else "The job is still being submitted"
    if view.only_watches:
        return "The cluster knows no job with the handle that this sensor was given"
    return "The job's folder is gone from the cluster, or the API server cannot see it"


def _as_the_task_saw_it(status: JobStatus, job: Attempt) -> JobStatus:
    """Keep the prices at which a job ran, and the reason of one that was withdrawn and so looks cancelled."""
    if (usage := job.get("usage")) and usage["run_seconds"] is not None:
        status = replace(status, usage=usage)
    withdrawn = job["kind"] == "queue_timeout"
    return replace(status, state=AppState[job["state"]], error=_error(job)) if withdrawn else status


def _error(job: Attempt) -> Failure | None:
    return failure(job["kind"], job["message"] or "", host=job["host"]) if job["kind"] else None


def _from_task_state(view: JobView, index: int) -> _JobInfo:
    job, refusal = view.jobs[index], view.refusal(index)
    status = JobStatus(
        job["handle"],
        AppState[job["state"]],
        reason=refusal or "",
        error=_error(job),
        scheduler_id=job["scheduler_id"],
        usage=job.get("usage") or unmeasured(),
        ended_at=job.get("ended_at"),
    )
    return _JobInfo(status)


def _xcoms_of(view: JobView, status: JobStatus, *keys: str) -> dict[str, Any]:
    """Return the task's XComs if they describe this job. They describe only the latest."""
    xcoms = read_xcoms(view.task, ("handle", *keys))
    return xcoms if xcoms.pop("handle", None) == status.handle else {}


def _with_xcoms(view: JobView, status: JobStatus) -> _JobInfo:
    xcoms = _xcoms_of(view, status, *_XCOMS)
    fields: dict[str, Any] = {key: value for key, value in xcoms.items() if isinstance(value, _XCOMS[key])}
    logs = fields.pop("logs", None)
    return _JobInfo(replace(status, **fields), logs=logs)


def _outcome(viewer: Viewer, view: JobView, status: JobStatus) -> dict[str, Any]:
    """Return the job's result as text, and its outputs' addresses, for a user who may read XComs."""
    if not (status.ended and viewer.may_read_xcoms(view.task.dag_id)):
        return {"result": None, "outputs": {}}
    result = None if status.result is None else storable(json.dumps(status.result, indent=2, ensure_ascii=False))
    if result and len(result) > _LONGEST_RESULT:
        result = f"{result[:_LONGEST_RESULT]}\n… The XCom `result` has the rest."
    outputs = _xcoms_of(view, status, "outputs").get("outputs")
    return {"result": result, "outputs": outputs if isinstance(outputs, dict) else {}}


def _summary(view: JobView, index: int, job: _JobInfo) -> dict[str, Any]:
    status, manifest = job.status, job.manifest
    cause = headline(status.error) if status.error else None
    why = view.cancel_reason(index)
    if why == OUT_OF_TIME:
        cause = "The task reached its timeout, so it stopped the job"
    elif why:
        cause = f"The job was cancelled because {why}"
    return {
        "handle": status.handle,
        "scheduler_id": status.scheduler_id,
        "state": "TIMED_OUT" if why == OUT_OF_TIME else status.state.name,
        "conn_id": view.jobs[index].get("torchx_conn_id"),
        "fallback": view.jobs[index].get("fallback", 0),
        "ended": status.ended,
        "ended_at": status.ended_at or view.jobs[index].get("ended_at"),
        "headline": cause,
        "submitted": not (view.latest and view.latest.handle == status.handle) or view.latest.submitted or job.live,
        "events": status.events,
        "created": manifest["created"] if manifest else None,
        "try_number": manifest["labels"].get("try_number") if manifest else None,
    }


def _details(view: JobView, index: int, job: _JobInfo) -> dict[str, Any]:
    status = job.status
    keys = ("reason", "error", "replicas", "restarts", "job_dir", "checkpoint_dir", "progress", "estimated_start")
    return {
        **_summary(view, index, job),
        **{key: getattr(status, key) for key in keys},
        "events": (),
        "memory_mb": status.runs[-1]["memory_mb"] if status.runs else None,
        "live": job.live,
        "logs": job.logs or {},
    }
