"""Decides a job's status from the scheduler's state and the job's record. These functions are pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchx.specs import AppState

from airflow_torchx.models.array import array_id
from airflow_torchx.models.status import ENDED, JobStatus
from airflow_torchx.models.usage import never_started, usage_of
from airflow_torchx.runtime.each import report
from airflow_torchx.runtime.record import (
    CANCELLED,
    FENCE_SECONDS,
    REVOKED,
    Failure,
    Manifest,
    Record,
    ReplicaRecord,
    failure,
)
from airflow_torchx.runtime.replica.cause import is_secondary

#: Seconds for which a missing job or record may still turn up: NFS hides new files, and schedulers drop a live job.
CONFIRM_SECONDS = 45.0
#: A running job touches its record every minute. After this many seconds, no newer one is on its way.
ABANDONED = 600.0

#: Exit codes from this one up stand for a signal.
_KILLED = 128
_UNFINISHED = (AppState.PENDING.name, AppState.RUNNING.name)
_NO_RECORD = "the scheduler says so, but the job's last record is missing, and with it any result"


class SchedulerState(NamedTuple):
    """What a scheduler says of a job."""

    scheduler_id: str
    state: AppState
    #: Why it waits, or the scheduler's own text for how it ended.
    reason: str = ""
    #: An ``error.kind``, where the scheduler and not the program ended the job.
    kind: str | None = None
    exit_code: int | None = None
    #: The host at fault, if the scheduler tells.
    host: str | None = None
    #: Seconds for which this ending may still turn into a requeue.
    settle: float = 0.0
    #: When the scheduler expects a pending job to start, in seconds since the epoch.
    estimated_start: float | None = None

    @property
    def is_plain_failure(self) -> bool:
        """Whether the job failed, and the scheduler does not say that it ended the job itself."""
        return self.state == AppState.FAILED and not self.kind


@dataclass(slots=True)
class Observation:
    """What one poll found of a job, in the scheduler and in the job store."""

    #: None when the scheduler answered, and does not know the job.
    scheduler_state: SchedulerState | None = None
    manifest: Manifest | None = None
    record: Record | None = None
    #: Why the key was withdrawn, if it was: ``CANCELLED`` or ``REVOKED``.
    withdrawn: str | None = None
    #: The id under which the job was queued, for when the scheduler has forgotten it.
    scheduler_id: str | None = None
    #: The id of the one job of this name that may run the program, once one has started.
    claimed_by: str | None = None
    job_dir: str | None = None
    #: No newer record can be on its way.
    certain: bool = False
    #: Why the record cannot be read. That is an outage, and never an outcome.
    fault: str | None = None
    #: Others submitted the job, so it has no record.
    foreign: bool = False
    #: The job's plan, which holds its secrets, is still on the disk.
    has_plan: bool = False
    #: Seconds for which the replicas of a job that the scheduler has forgotten may run on.
    may_run_for: float = 0.0
    #: For a job that ended before it had started, the seconds for which it had waited.
    waited: float | None = None
    #: An array has no record. These are its elements by index, and where their results are if XCom cannot hold them.
    elements: "dict[int, Observation] | None" = None
    results_file: str | None = None
    #: For an element, whether its record was read without its large result.
    result_omitted: bool = False

    @property
    def ran_in(self) -> str | None:
        """For an element that succeeded in an earlier job, that job's app id."""
        return self.record.get("ran_in") if self.record else None

    @property
    def is_live(self) -> bool:
        return bool(self.scheduler_state and self.scheduler_state.state not in ENDED)

    @property
    def has_outcome(self) -> bool:
        """Whether the record alone gives the outcome. It does not for a job that was ended from outside."""
        record = self.record
        return bool(record and record["ended"] and (not record["error"] or record["error"]["role"]))

    @property
    def needs_history(self) -> bool:
        """Whether only the scheduler's accounting can tell how the job ended."""
        return not (self.scheduler_state or self.fault or self.has_outcome)

    def pick(self, listed: Sequence[SchedulerState]) -> SchedulerState | None:
        """Return the job that holds the claim, else a live one. A submission that timed out can leave several."""
        candidates = [row for row in listed if self.claimed_by in (None, row.scheduler_id, array_id(row.scheduler_id))]
        return next((row for row in candidates if row.state not in ENDED), candidates[-1] if candidates else None)


class Verdict(NamedTuple):
    status: JobStatus
    #: Seconds for which every poll must reach this verdict before it is reported.
    confirm_for: float = 0.0


class _Outcome(NamedTuple):
    state: AppState
    reason: str = ""
    error: Failure | None = None
    confirm_for: float = 0.0


def judge(handle: str, job: Observation) -> Verdict:
    """Return the job's status, and how long it must hold before it is reported."""
    outcome = _outcome(job)
    record, row = job.record, job.scheduler_state
    status = JobStatus(
        handle=handle,
        state=outcome.state,
        reason=outcome.reason,
        error=outcome.error,
        result=record["result"] if record and outcome.state in ENDED else None,
        replicas=_replicas(job, outcome),
        scheduler_id=row.scheduler_id if row else job.scheduler_id,
        job_dir=job.job_dir,
        checkpoint_dir=job.manifest["checkpoint_dir"] if job.manifest else None,
        events=record["events"] if record else (),
        restarts=record["restarts"] if record else 0,
        made_progress=record.get("made_progress") if record else None,
        failed_hosts=record.get("failed_hosts", {}) if record else {},
        exists=bool(row or job.manifest or record),
        unreadable=bool(job.fault),
        estimated_start=row.estimated_start if row else None,
    )
    if job.manifest and (total := job.manifest.get("items")):
        status = _with_items(status, record, total)
    # Under a withdrawn key a requeue would run nothing, so there is none to wait for.
    settle = row.settle if row and status.ended and not job.withdrawn else 0.0
    return Verdict(status, max(outcome.confirm_for, settle))


def with_usage(status: JobStatus, job: Observation, prices: Mapping[str, float]) -> JobStatus:
    """Return the status with what the job has used, if that is known."""
    if runs := job.record.get("usage") if job.record else None:
        usage = usage_of(runs, status.error["kind"] if status.error else None, prices)
        return replace(status, usage=usage, runs=runs, ended_at=runs[-1]["until"] if status.ended else None)
    if status.ended and job.waited is not None:
        return replace(status, usage=never_started(job.waited, prices))
    return status


def _with_items(status: JobStatus, record: Record | None, total: int) -> JobStatus:
    progress = (record and record.get("progress")) or report.count({"PENDING": total})
    if status.ended or status.state == AppState.PENDING:  # A leader that was killed left its last counts.
        progress = progress.copy()
        progress["waiting"] += progress["running"]
        progress["running"], progress["seconds_left"] = 0, None
    return replace(status, progress=progress, items=(record.get("items") if record else None) if status.ended else [])


def _outcome(job: Observation) -> _Outcome:
    row, record = job.scheduler_state, job.record
    if row and row.state not in ENDED:
        # Even an ended record may be followed by a requeue, and the replicas may still hold their hosts.
        return _Outcome(row.state, row.reason)
    if job.fault:
        return _Outcome(AppState.UNKNOWN, job.fault)
    # When the scheduler interrupts a job, its trainers save, may write a result, and exit with 0.
    interrupted = row and row.kind in ("cancelled", "preempted", "time_limit")
    if record and record["ended"] and not record["error"] and not interrupted:
        return _Outcome(AppState.SUCCEEDED)
    if row and row.kind:
        # A host that is cut off may still run the job, until it sees the marker.
        may_run = job.withdrawn == REVOKED and record and not (record["ended"] or job.certain)
        return _failed(_ended_by_scheduler(row, row.kind, record), FENCE_SECONDS if may_run else 0.0)
    if record and record["ended"] and record["error"]:
        return _failed(record["error"])
    # A leader that its scheduler has forgotten may still be alive, and needs time to stop its replicas.
    stopped = job.withdrawn and (row or not record)
    confirm_for = 0.0 if stopped or job.certain or (row and job.foreign) else max(CONFIRM_SECONDS, job.may_run_for)
    if row and row.state == AppState.SUCCEEDED:  # The leader exits with 0 only when the job has succeeded.
        if job.foreign:
            return _Outcome(AppState.SUCCEEDED)
        return _Outcome(AppState.SUCCEEDED, _NO_RECORD, confirm_for=0.0 if job.certain else CONFIRM_SECONDS)
    if job.withdrawn == CANCELLED:
        return _failed(failure("cancelled", "the job was cancelled"), confirm_for)
    # A leader exits with its program's code, also if a full disk has kept that from the record.
    if row and row.state == AppState.FAILED and (not record or 0 < (row.exit_code or 0) < _KILLED):
        error = failure("application", row.reason or "the job failed", host=row.host, exit_code=row.exit_code)
        return _failed(error, confirm_for)
    how = f"it ended ({row.reason or row.state.name})" if row else "the scheduler does not know it"
    return _failed(failure("lost", f"the job is lost: {how}, and it left no outcome"), confirm_for)


def _ended_by_scheduler(row: SchedulerState, kind: str, record: Record | None) -> Failure:
    own = record["error"] if record else None
    if own and own["kind"] == kind and own["host"] and row.host in (None, own["host"]):
        return own
    if own and kind == "out_of_memory":
        memory = own.get("memory") or "host"
        return Failure(**{**own, "kind": kind, "message": f"out of memory: {own['message']}", "memory": memory})
    if own and own["role"] and own["traceback"] and not is_secondary(own) and kind in ("preempted", "time_limit"):
        return own  # The program had raised, and its peers were still being stopped. A bug is never resubmitted.
    return failure(kind, row.reason or kind, host=row.host, exit_code=row.exit_code)


def _failed(error: Failure, confirm_for: float = 0.0) -> _Outcome:
    state = AppState.CANCELLED if error["kind"] == "cancelled" else AppState.FAILED
    return _Outcome(state, error=error, confirm_for=confirm_for)


def _replicas(job: Observation, outcome: _Outcome) -> list[ReplicaRecord]:
    source = job.record or job.manifest
    replicas = source["replicas"] if source else []
    if outcome.state not in ENDED:
        return replicas
    # A leader that was killed leaves its replicas on record as they last were.
    return [
        ReplicaRecord(**{**replica, "state": outcome.state.name}) if replica["state"] in _UNFINISHED else replica
        for replica in replicas
    ]
