"""Turns TorchX's description of a job into a ``JobStatus``."""

import json
import time

from torchx.schedulers.api import DescribeAppResponse
from torchx.specs import NONE, AppState

from airflow_torchx.backends.torchx.store import Receipt
from airflow_torchx.models.status import ENDED, JobStatus
from airflow_torchx.models.verdict import CONFIRM_SECONDS
from airflow_torchx.runtime.record import Failure, ReplicaRecord, failure
from airflow_torchx.runtime.text import Redactor, storable


def status_of(handle: str, app_id: str, job: DescribeAppResponse | None, receipt: Receipt | None) -> JobStatus:
    cancelled = bool(receipt and receipt["cancelled"])
    redactor = Redactor(receipt["secrets"] if receipt else ())
    error: Failure | None = None
    if job is None and not cancelled:
        if receipt and time.time() - receipt["manifest"]["created"] < CONFIRM_SECONDS:
            return JobStatus(handle, AppState.UNKNOWN, "the scheduler does not show the job yet", scheduler_id=app_id)
        state, error = AppState.FAILED, failure("lost", "the scheduler does not know the job, or has forgotten it")
    elif job is None or job.state == AppState.CANCELLED or (cancelled and job.state == AppState.FAILED):
        state, error = AppState.CANCELLED, failure("cancelled", "the job was cancelled")
    else:
        state = AppState(job.state)
        error = _failure(job, redactor) if state == AppState.FAILED else None
    reason = storable(redactor.text(job.msg)) if job and job.msg != NONE and state not in ENDED else ""
    return JobStatus(
        handle,
        state,
        reason or ("the scheduler reports no state" if state == AppState.UNKNOWN else ""),
        error=error,
        replicas=_replicas(job, receipt, state),
        scheduler_id=app_id,
        restarts=max(job.num_restarts, 0) if job else 0,
        exists=bool(job or receipt),
    )


def _replicas(job: DescribeAppResponse | None, receipt: Receipt | None, state: AppState) -> list[ReplicaRecord]:
    """Return the replicas. Where the scheduler reports none, each has the job's state."""
    if job and job.roles_statuses:
        return [
            ReplicaRecord(
                role=role.role, replica=int(each.id), host=each.hostname or None, state=each.state.name, exit_code=None
            )
            for role in job.roles_statuses
            for each in role.replicas
        ]
    if job and job.roles:
        names = [(role.name, number) for role in job.roles for number in range(role.num_replicas)]
    else:
        names = [(each["role"], each["replica"]) for each in receipt["manifest"]["replicas"]] if receipt else []
    return [ReplicaRecord(role=role, replica=k, host=None, state=state.name, exit_code=None) for role, k in names]


def _failure(job: DescribeAppResponse, redactor: Redactor) -> Failure:
    failed = [each for role in job.roles_statuses for each in role.replicas if each.state == AppState.FAILED]
    # Only one that left an error file can be told from those that died of it.
    culprits = [each for each in failed if each.structured_error_msg != NONE] or failed
    reports = (*(each.structured_error_msg for each in culprits), job.structured_error_msg, job.msg)
    message, traceback = _report(next((each for each in reports if each and each != NONE), "the job failed"))
    error = failure(
        "application", storable(redactor.text(message)), traceback=storable(redactor.text(traceback)) or None
    )
    if len(culprits) == 1:
        error["role"], error["replica"] = culprits[0].role, int(culprits[0].id)
        error["host"] = culprits[0].hostname or None
    return error


def _report(text: str) -> tuple[str, str]:
    """Return the message and the traceback of torchelastic's error file, or else the text as it is."""
    try:
        report = json.loads(text)["message"]
        if isinstance(report, str):
            return report, ""
        return str(report["message"]), str(report.get("extraInfo", {}).get("py_callstack", ""))
    except (ValueError, KeyError, TypeError, AttributeError):
        return text, ""
