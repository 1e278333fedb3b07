"""The life-cycle table, as pure functions."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto

from torchx.specs import AppState

from airflow_torchx.models.recovery import Recovery, may_resubmit
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import Failure
from airflow_torchx.task.state import ClusterRef, TaskState, TryInfo

AWAITING_A_WORKER = ("scheduled", "queued")
_LONGEST_MESSAGE = 500


class Step(Enum):
    #: Store a new key, and submit under it.
    SUBMIT = auto()
    #: A key is stored, and may or may not have its job. Submitting under it gives exactly one.
    FINISH_SUBMITTING = auto()
    ADOPT = auto()
    #: Make sure that the old job is over for good, before any new one.
    RETIRE = auto()


def was_cleared(before: TryInfo, now: TryInfo) -> bool:
    """Tell a clear from a retry. A clear renews the trace context, and most clears change ``max_tries``."""
    if now.max_tries != before.max_tries or now.try_number < before.try_number:
        return True
    if before.trace and now.trace:
        return before.trace != now.trace
    # An earlier release noted no trace, and ``max_tries`` stays if the worker was dead or the DAG has fewer retries.
    # A try after the last is no proof by itself: a scheduler that restarts gives one to each task that was running.
    return now.clears != before.clears and (before.is_last or now.retries != before.retries)


def is_same_try(before: TryInfo, now: TryInfo) -> bool:
    """Tell whether a try has only come back to a worker. A task that Airflow expands anew counts its tries anew."""
    return now.try_number == before.try_number and not (before.trace and now.trace and before.trace != now.trace)


def is_same_task(before: TryInfo, now: TryInfo) -> bool:
    """Tell whether a job's try can be one of this task instance, and not of a namesake in another Airflow."""
    return now.clears > before.clears or (now.clears == before.clears and not was_cleared(before, now))


def begin(ledger: TaskState | None, turn: TryInfo, now: float, new_lineage: str) -> TaskState:
    """Return the ledger for this try. A try that only comes back to a worker keeps its own."""
    if ledger is None:
        return TaskState(turn=turn, started=now, lineage=new_lineage)
    if is_same_try(ledger.turn, turn):
        return ledger
    if was_cleared(ledger.turn, turn):
        return TaskState(turn=turn, started=now, lineage=new_lineage, job=ledger.job)
    return ledger.updated(turn=turn, started=now, inherited=len(ledger.attempts), cursor=None, cancel_at=None)


def next_step(ledger: TaskState, place: ClusterRef) -> Step:
    """Decide how to come by a job to watch. ``place`` is where the task would send a new one."""
    job = ledger.job
    if job is None:
        return Step.SUBMIT
    if job.lineage != ledger.lineage:
        return Step.RETIRE
    if job.ending == AppState.SUCCEEDED.name or job.final:  # The try that saw it died before it could say so.
        return Step.ADOPT
    if job.ending or job.condemned:
        return Step.RETIRE
    if job.submitted:
        return Step.ADOPT
    return Step.FINISH_SUBMITTING if job.place == place else Step.RETIRE


def ran_out_of_time(status: JobStatus | None, *, trigger_cancels: bool) -> bool:
    """Read a job's status past the deadline. If it was cancelled, a trigger did that, and its event was lost."""
    if not (status and status.ended):
        return True
    # Some schedulers forget a job as they cancel it.
    return trigger_cancels and (status.state == AppState.CANCELLED or _is_lost(status))


def overran(before: TaskState, now: TaskState, limit: float) -> bool:
    """Tell whether a retry begins after the try before it was due to run out of time, and takes over its job."""
    is_retry = now.lineage == before.lineage and now.turn.try_number != before.turn.try_number
    has_job = bool(before.job and before.job.submitted and before.job.lineage == before.lineage)
    return is_retry and has_job and now.started >= before.started + limit


def cancelled_at_deadline(before: TaskState, status: JobStatus) -> bool:
    """Tell whether a try that overran had its job cancelled by a trigger. That may still be under way."""
    return before.cancel_at is not None and ran_out_of_time(status, trigger_cancels=True)


def after_ending(ledger: TaskState, status: JobStatus) -> TaskState:
    """Note the end of the latest job. Noting it again changes nothing."""
    job = ledger.job
    if job is None or job.ending:
        return ledger
    attempt = status.attempt()
    attempt["message"] = attempt["message"] and attempt["message"][:_LONGEST_MESSAGE]
    counts = job.lineage == ledger.lineage and (job.submitted or status.exists)
    return ledger.updated(
        job=job.updated(ending=status.state.name), attempts=(*ledger.attempts, attempt) if counts else ledger.attempts
    )


def wants_resubmit(ledger: TaskState, recovery: Recovery | None) -> bool:
    """Decide on another job in this try, now that one has ended."""
    of_this_try = ledger.attempts[ledger.inherited :]
    return bool(of_this_try) and may_resubmit(recovery, of_this_try)


def may_turn_up(status: JobStatus) -> bool:
    """Tell whether a failed job's key could still run: it is lost, or is free for a submission that lands late."""
    started = any(replica["host"] for replica in status.replicas)
    return _is_lost(status) or bool(status.error and not started)


def goes_on_elsewhere(task_state: str | None) -> bool:
    """Tell whether a worker's task has passed to a triggerer or to another try, which sees to its job."""
    return task_state in ("up_for_retry", "deferred", "up_for_reschedule", *AWAITING_A_WORKER)


def killed_on_purpose(task_state: str | None) -> bool:
    """Read a kill. A task that runs on is being evicted."""
    return task_state != "running" and not goes_on_elsewhere(task_state)


def trigger_killed_on_purpose(task_state: str | None, *, handed_back: bool) -> bool:
    """Read a trigger's ``on_kill``, which also fires when another triggerer has taken over.

    A task that awaits a worker was cleared, unless that other triggerer has ``handed_back`` the job. The next try would
    cancel the job too, but may wait for hours.
    """
    return not handed_back if task_state in AWAITING_A_WORKER else killed_on_purpose(task_state)


def why_killed(task_state: str | None) -> str:
    marked = task_state in ("failed", "success", "skipped")
    return f"the task was marked {task_state}" if marked else "the task was cleared"


def with_verdict(fresh: JobStatus, state: AppState, error: Failure | None) -> JobStatus:
    """Keep the ending that a trigger made sure of, where a new look has doubts or the scheduler has forgotten."""
    in_doubt = fresh.state == AppState.UNKNOWN or _is_lost(fresh)
    # Our record is waited for, as it holds the result or the traceback. A failure may never have had one.
    if in_doubt and not fresh.unreadable and (error or not fresh.exists):
        return replace(fresh, state=state, error=error, reason="")
    return fresh


def _is_lost(status: JobStatus) -> bool:
    return status.error is not None and status.error["kind"] == "lost"
