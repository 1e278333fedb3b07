"""The life cycle's decisions, as pure functions."""

from dataclasses import replace
from enum import Enum, auto

from torchx.specs import AppState

from airflow_torchx.exceptions import OutOfMemory, QueueTimeout
from airflow_torchx.models.recovery import Recovery, may_resubmit
from airflow_torchx.models.status import Attempt, JobStatus
from airflow_torchx.runtime.record import Failure
from airflow_torchx.task.state import ClusterRef, TaskState, TryInfo

WAITING_FOR_WORKER = ("scheduled", "queued")
#: Why a task cancels its job at its ``execution_timeout``.
OUT_OF_TIME = "the task has run out of time"
_LONGEST_MESSAGE = 500
#: Airflow wants a task state to stay under 64 KB.
_MOST_CLEARED, _MOST_FAILED_HOSTS = 50, 100


class Step(Enum):
    #: Store a new key, and submit under it.
    SUBMIT = auto()
    #: A key is stored, and may or may not have its job. Submitting under it gives exactly one.
    FINISH_SUBMITTING = auto()
    ADOPT = auto()
    #: Make sure that the old job has ended and cannot start again, before submitting a new one.
    CANCEL_PREVIOUS = auto()


def was_cleared(before: TryInfo, now: TryInfo) -> bool:
    """Return whether the task was cleared. A clear renews the trace context, and most change ``max_tries``."""
    if now.max_tries != before.max_tries or now.try_number < before.try_number:
        return True
    if before.trace and now.trace:
        return before.trace != now.trace
    # An earlier release saved no trace, and ``max_tries`` stays if the worker was dead or the DAG has fewer retries.
    # A try after the last is no proof by itself: a scheduler that restarts gives one to each task that was running.
    return now.clears != before.clears and (before.is_last or now.retries != before.retries)


def is_same_try(before: TryInfo, now: TryInfo) -> bool:
    """Return whether the same try is back on a worker. Try numbers restart when a mapped task is expanded again."""
    return now.try_number == before.try_number and not (before.trace and now.trace and before.trace != now.trace)


def is_retry(before: TryInfo, now: TryInfo) -> bool:
    return not (is_same_try(before, now) or was_cleared(before, now))


def is_same_task(before: TryInfo, now: TryInfo) -> bool:
    """Return whether a job's try can be this task instance's, and not a like-named one's in another Airflow."""
    return now.clears > before.clears or (now.clears == before.clears and not was_cleared(before, now))


def begin(state: TaskState | None, try_info: TryInfo, now: float, new_lineage: str) -> TaskState:
    """Return the state with which this try starts. A try that is only back on a worker keeps its own."""
    if state is None:
        return TaskState(try_info=try_info, started=now, lineage=new_lineage)
    if is_same_try(state.try_info, try_info):
        return state
    if was_cleared(state.try_info, try_info):
        cleared = _with_cleared(state, *state.attempts)
        return TaskState(try_info=try_info, started=now, lineage=new_lineage, job=state.job, cleared=cleared)
    return state.updated(try_info=try_info, started=now, inherited=len(state.attempts), cursor=None, cancel_at=None)


def next_step(state: TaskState, cluster: ClusterRef) -> Step:
    """Decide whether to submit, adopt or cancel. ``cluster`` is where the task would send a new one."""
    job = state.job
    if job is None:
        return Step.SUBMIT
    if job.lineage != state.lineage:
        return Step.CANCEL_PREVIOUS
    if job.end_state == AppState.SUCCEEDED.name or job.final:  # The try that saw it died before reporting it.
        return Step.ADOPT
    if job.end_state or job.marked_for_cancel:
        return Step.CANCEL_PREVIOUS
    if job.submitted:
        return Step.ADOPT
    return Step.FINISH_SUBMITTING if job.cluster == cluster else Step.CANCEL_PREVIOUS


def needs_new_job(state: TaskState) -> bool:
    return state.job is None or next_step(state, state.job.cluster) == Step.CANCEL_PREVIOUS


def first_fallback(state: TaskState) -> int:
    """Return where a new job is tried first. That is the task's own cluster, with two exceptions.

    They are a job that this try has just withdrawn, and one that has just run out of memory.
    """
    job = state.job
    if not (job and job.end_state) or (job.lineage, job.try_number) != (state.lineage, state.try_info.try_number):
        return 0
    if job.withdrawn:
        return job.fallback if job.started else job.fallback + 1
    # The larger amount is a multiple of what the job had there, and within that cluster's limits.
    ran_out_of_memory = state.attempts and state.attempts[-1]["kind"] == OutOfMemory.kind
    return job.fallback if ran_out_of_memory else 0


def checkpoint_storage(state: TaskState) -> str | None:
    """Return the ``storage`` that has the run's checkpoints. A job that was not seen to end may have started."""
    job = state.job
    return job.storage if job and job.lineage == state.lineage and not job.end_state else state.checkpoints_on


def lost_default_connection(state: TaskState, cluster: ClusterRef) -> bool:
    """Return whether a retry would submit from the worker, because the default connection is not found."""
    job = state.job
    if not job or job.lineage != state.lineage or job.cluster.conn_id != "torchx_default":
        return False
    return cluster.conn_id is None and cluster.scheduler == job.cluster.scheduler


def ran_out_of_time(status: JobStatus | None, *, trigger_cancels: bool) -> bool:
    """Return whether a task that is past its deadline times out, or reports how its job ended."""
    if not (status and status.ended):
        return True
    # A trigger cancelled the job, and its event was lost. Some schedulers forget a job as they cancel it.
    return trigger_cancels and (status.state == AppState.CANCELLED or _is_lost(status))


def previous_try_overran(before: TaskState, now: TaskState, limit: float) -> bool:
    """Return whether a retry takes over the previous try's job after that try's deadline."""
    retried = now.lineage == before.lineage and now.try_info.try_number != before.try_info.try_number
    has_job = bool(before.job and before.job.submitted and before.job.lineage == before.lineage)
    return retried and has_job and now.started >= before.started + limit


def cancelled_at_deadline(before: TaskState, status: JobStatus | None) -> bool:
    """Return whether a try that overran had its job cancelled by a trigger. That may still be under way."""
    return before.cancel_at is not None and ran_out_of_time(status, trigger_cancels=True)


def after_end(state: TaskState, status: JobStatus) -> TaskState:
    """Return the state with the latest job's end recorded. Recording it again changes nothing."""
    job = state.job
    if job is None or job.end_state:
        return state
    attempt = status.attempt()
    attempt["message"] = attempt["message"] and attempt["message"][:_LONGEST_MESSAGE]
    state = state.updated(job=job.updated(end_state=status.state.name))
    if not (job.submitted or status.exists):
        return state
    if job.lineage != state.lineage:
        return state.updated(cleared=_with_cleared(state, attempt))
    if job.started or status.started or _is_lost(status):
        state = state.updated(checkpoints_on=job.storage)
    if attempt["kind"] != QueueTimeout.kind:  # A job that was withdrawn says nothing about progress.
        saved_nothing = attempt["kind"] == "time_limit" and status.made_progress is False
        state = state.updated(jobs_without_progress=state.jobs_without_progress + 1 if saved_nothing else 0)
    return state.updated(
        attempts=(*state.attempts, {**attempt, **job.where}),
        clusters={**state.clusters, status.handle: job.cluster},
        failed_hosts=tuple(dict.fromkeys([*status.failed_hosts, *state.failed_hosts]))[:_MOST_FAILED_HOSTS],
    )


def wants_resubmit(state: TaskState, recovery: Recovery | None) -> bool:
    """Return whether this try submits another job, now that one has ended."""
    of_this_try = state.attempts[state.inherited :]
    return bool(of_this_try) and may_resubmit(recovery, of_this_try)


def may_still_run(status: JobStatus) -> bool:
    """Return whether a failed job might yet run: it is lost, or never started and a late submission could start it."""
    started = any(replica["host"] for replica in status.replicas)
    return _is_lost(status) or bool(status.error and not started)


def continues_elsewhere(airflow_state: str | None) -> bool:
    """Return whether the task has passed to a triggerer or to another try, which takes care of its job."""
    return airflow_state in ("up_for_retry", "deferred", "up_for_reschedule", *WAITING_FOR_WORKER)


def killed_on_purpose(airflow_state: str | None) -> bool:
    """Return whether a person stopped the task. A killed task that Airflow shows as running is being evicted."""
    return airflow_state != "running" and not continues_elsewhere(airflow_state)


def trigger_killed_on_purpose(airflow_state: str | None, *, handed_back: bool) -> bool:
    """Return whether a person stopped a deferred task. ``on_kill`` also fires when another triggerer takes over.

    A task that awaits a worker was cleared, unless that other triggerer has ``handed_back`` the job. The next try would
    cancel the job too, but may wait for hours.
    """
    return not handed_back if airflow_state in WAITING_FOR_WORKER else killed_on_purpose(airflow_state)


def why_killed(airflow_state: str | None) -> str:
    marked = airflow_state in ("failed", "success", "skipped")
    return f"the task was marked {airflow_state}" if marked else "the task was cleared"


def with_confirmed_end(fresh: JobStatus, state: AppState, error: Failure | None) -> JobStatus:
    """Return the fresh status, with the end that a trigger confirmed if the fresh one is unknown or lost."""
    in_doubt = fresh.state == AppState.UNKNOWN or _is_lost(fresh)
    # Our record is waited for, as it holds the result or the traceback. A failure may never have had one.
    if in_doubt and not fresh.unreadable and (error or not fresh.exists):
        return replace(fresh, state=state, error=error, reason="")
    return fresh


def _with_cleared(state: TaskState, *attempts: Attempt) -> tuple[object, ...]:
    return (*state.cleared, *({**each, "message": None} for each in attempts))[-_MOST_CLEARED:]


def _is_lost(status: JobStatus) -> bool:
    return status.error is not None and status.error["kind"] == "lost"
