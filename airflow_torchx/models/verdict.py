"""The scheduler's word and the job's record, weighed into one status."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchx.specs import AppState

from airflow_torchx.models.status import ENDED, JobStatus
from airflow_torchx.runtime.cause import is_echo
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

#: Seconds for which a missing job or record may still turn up: NFS hides new files, and schedulers drop a live job.
PATIENCE = 45.0
#: A running job touches its record every minute. After this many seconds, no newer one is on its way.
ABANDONED = 600.0

#: Exit codes from this one up stand for a signal.
_KILLED = 128
_NO_RECORD = "the scheduler says so, but the job's last record is missing, and with it any result"


class SchedulerState(NamedTuple):
    """What a scheduler says of a job."""

    scheduler_id: str
    state: AppState
    #: Why it waits, or the scheduler's own words for how it ended.
    reason: str = ""
    #: An ``error.kind``, where the scheduler and not the program ended the job.
    kind: str | None = None
    exit_code: int | None = None
    #: The host at fault, if the scheduler tells.
    host: str | None = None
    #: Seconds for which this ending may still turn into a requeue.
    settle: float = 0.0

    @property
    def is_plain_failure(self) -> bool:
        """Whether the job failed, and the scheduler does not say that it ended the job itself."""
        return self.state == AppState.FAILED and not self.kind


@dataclass(slots=True)
class Observation:
    """One look at a job. The word must be taken before the record, so that an ended job shows its last record."""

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

    @property
    def has_outcome(self) -> bool:
        """Whether the record alone tells the outcome. It can only guess why the job was ended from outside."""
        record = self.record
        return bool(record and record["ended"] and (not record["error"] or record["error"]["role"]))

    @property
    def needs_history(self) -> bool:
        """Whether only the scheduler's accounting can tell how the job ended."""
        return not (self.scheduler_state or self.fault or self.has_outcome)

    def pick(self, words: Sequence[SchedulerState]) -> SchedulerState | None:
        """Choose among jobs of one name, which a submission that timed out can leave: the claim's, else a live one."""
        if len(words) == 1:
            return words[0] if self.claimed_by in (None, words[0].scheduler_id) else None
        candidates = [word for word in words if self.claimed_by in (None, word.scheduler_id)]
        return next((word for word in candidates if word.state not in ENDED), candidates[-1] if candidates else None)


class Verdict(NamedTuple):
    status: JobStatus
    #: Seconds for which the same verdict must be reached before it is believed.
    patience: float = 0.0


class _Ruling(NamedTuple):
    state: AppState
    reason: str = ""
    error: Failure | None = None
    patience: float = 0.0


def judge(handle: str, seen: Observation) -> Verdict:
    ruling = _rule(seen)
    record, word = seen.record, seen.scheduler_state
    status = JobStatus(
        handle=handle,
        state=ruling.state,
        reason=ruling.reason,
        error=ruling.error,
        result=record["result"] if record and ruling.state in ENDED else None,
        replicas=_replicas(seen, ruling),
        scheduler_id=word.scheduler_id if word else seen.scheduler_id,
        job_dir=seen.job_dir,
        checkpoint_dir=seen.manifest["checkpoint_dir"] if seen.manifest else None,
        events=record["events"] if record else (),
        restarts=record["restarts"] if record else 0,
        exists=bool(word or seen.manifest or record),
        unreadable=bool(seen.fault),
    )
    # Under a withdrawn key a requeue would run nothing, so there is none to wait for.
    settle = word.settle if word and status.ended and not seen.withdrawn else 0.0
    return Verdict(status, max(ruling.patience, settle))


def _rule(seen: Observation) -> _Ruling:
    word, record = seen.scheduler_state, seen.record
    if word and word.state not in ENDED:
        # Even an ended record may be followed by a requeue, and the replicas may still hold their hosts.
        return _Ruling(word.state, word.reason)
    if seen.fault:
        return _Ruling(AppState.UNKNOWN, seen.fault)
    if record and record["ended"] and not record["error"] and not _overrules_success(word):
        return _Ruling(AppState.SUCCEEDED)
    if word and word.kind:
        # A host that is cut off may still run the job, until it sees the marker.
        may_run = seen.withdrawn == REVOKED and record and not (record["ended"] or seen.certain)
        return _failed(_ended_by_scheduler(word, word.kind, record), FENCE_SECONDS if may_run else 0.0)
    if record and record["ended"] and record["error"]:
        return _failed(record["error"])
    # A leader that its scheduler has forgotten may still be alive, and needs time to stop its replicas.
    stopped = seen.withdrawn and (word or not record)
    patience = 0.0 if stopped or seen.certain or (word and seen.foreign) else max(PATIENCE, seen.may_run_for)
    if word and word.state == AppState.SUCCEEDED:  # The leader exits with 0 only when the job has succeeded.
        if seen.foreign:
            return _Ruling(AppState.SUCCEEDED)
        return _Ruling(AppState.SUCCEEDED, _NO_RECORD, patience=0.0 if seen.certain else PATIENCE)
    if seen.withdrawn == CANCELLED:
        return _failed(failure("cancelled", "the job was cancelled"), patience)
    # A leader exits with its program's code, also if a full disk has kept that from the record.
    if word and word.state == AppState.FAILED and (not record or 0 < (word.exit_code or 0) < _KILLED):
        error = failure("application", word.reason or "the job failed", host=word.host, exit_code=word.exit_code)
        return _failed(error, patience)
    how = f"it ended ({word.reason or word.state.name})" if word else "the scheduler does not know it"
    return _failed(failure("lost", f"the job is lost: {how}, and it left no outcome"), patience)


def _overrules_success(word: SchedulerState | None) -> bool:
    """Tell whether the scheduler interrupted the job. Trainers then save, may write a result, and exit with 0."""
    return word is not None and word.kind in ("cancelled", "preempted", "time_limit")


def _ended_by_scheduler(word: SchedulerState, kind: str, record: Record | None) -> Failure:
    own = record["error"] if record else None
    if own and own["kind"] == kind and own["host"] and word.host in (None, own["host"]):
        return own
    if own and kind == "out_of_memory":
        return Failure(**{**own, "kind": kind, "message": f"out of memory: {own['message']}"})
    if own and own["role"] and own["traceback"] and not is_echo(own) and kind in ("preempted", "time_limit"):
        return own  # The program had raised, and its peers were still being stopped. A bug is never resubmitted.
    return failure(kind, word.reason or kind, host=word.host, exit_code=word.exit_code)


def _failed(error: Failure, patience: float = 0.0) -> _Ruling:
    state = AppState.CANCELLED if error["kind"] == "cancelled" else AppState.FAILED
    return _Ruling(state, error=error, patience=patience)


def _replicas(seen: Observation, ruling: _Ruling) -> list[ReplicaRecord]:
    source = seen.record or seen.manifest
    replicas = source["replicas"] if source else []
    if ruling.state not in ENDED:
        return replicas
    # A leader that was killed leaves its replicas on record as they last were.
    return [
        ReplicaRecord(**{**replica, "state": ruling.state.name}) if replica["state"] in _UNFINISHED else replica
        for replica in replicas
    ]


_UNFINISHED = (AppState.PENDING.name, AppState.RUNNING.name)
