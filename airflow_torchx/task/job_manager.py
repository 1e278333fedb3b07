"""The steps that a try takes with its job. A crash between any two leaves a task state that the next try can trust."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

from torchx.specs import AppState

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.backends.outage_retry import OUTAGES, retry_during_outage
from airflow_torchx.client.cancel import cancel
from airflow_torchx.client.job import with_logs
from airflow_torchx.client.watcher import Watch, follow, known_status
from airflow_torchx.exceptions import ClusterUnreachable, TorchXError
from airflow_torchx.models.handle import Handle, new_key
from airflow_torchx.models.recovery import Recovery, budget
from airflow_torchx.models.status import JobStatus, exception_for, headline
from airflow_torchx.models.usage import total
from airflow_torchx.runtime.record import Failure
from airflow_torchx.task import decisions
from airflow_torchx.task.decisions import Step
from airflow_torchx.task.interface import Task
from airflow_torchx.task.quarantine import Quarantine
from airflow_torchx.task.resubmitting import NextJob, ResubmitWouldNotHelp, prepare_resubmit, with_reason
from airflow_torchx.task.state import SUBMITTER_LABEL, ClusterRef, SubmittedJob, TaskState, decode, encode

ORPHAN_HINT = "If it runs on, the next try or `airflow torchx list --orphans` finds it"
#: Seconds beyond its grace period for which a task that is giving up waits to see its job end.
_CANCEL_MARGIN = 30.0


class JobManager:
    """Hold the task state, and watch and cancel the job that it names. ``TaskRunner`` puts the steps in order."""

    def __init__(self, task: Task, interval: float = 10) -> None:
        self._task, self._log, self._interval = task, task.log, interval
        self._begin(decode(task.load_state()))
        #: The job's last known status.
        self.status: JobStatus | None = None
        self._watch: Watch | None = None
        #: The cursor after the last lines that reached the task log.
        self._logged_to: Mapping[str, Any] | None = None

    def _begin(self, stored: TaskState | None) -> None:
        self._saved = stored
        #: The handles of the ended jobs that have been counted in Airflow's metrics.
        self._counted = {each["handle"] for each in (*stored.cleared, *stored.attempts)} if stored else set()
        self.state = decisions.begin(stored, self._task.try_info, time.time(), new_key(self._task.name))
        #: Whether the saved state is this very try's, which has been on a worker before.
        self.is_same_try = bool(stored and decisions.is_same_try(stored.try_info, self._task.try_info))

    @property
    def has_saved_state(self) -> bool:
        return self._saved is not None

    @property
    def job(self) -> SubmittedJob:
        if self.state.job is None:
            raise TorchXError("The task state no longer names this task's job; find it with `airflow torchx list`")
        return self.state.job

    @property
    def client(self) -> ClusterClient:
        """The client of the job's cluster. It raises if the job cannot be seen from here, and so would seem lost."""
        job = self.job
        client = self._task.client(job.cluster)
        if not job.handle or (job.end_state and decisions.next_step(self.state, job.cluster) == Step.CANCEL_PREVIOUS):
            return client
        if job.host:
            client.check_host(self.app_id, job.host)
        moved = (
            job.submitted and job.lineage == self.state.lineage and job.endpoint not in (None, endpoint_digest(client))
        )
        if moved and not client.manifests([self.app_id]):
            raise ClusterUnreachable(
                f"The connection {job.cluster.conn_id!r} now names another host, which does not know {job.name}. "
                "Change the connection back, or make sure that the job has ended and clear the task"
            )
        return client

    @property
    def may_be_running(self) -> bool:
        return bool(self.state.job and not self.job.end_state)

    def restore(self, found: TaskState) -> None:
        """Save a state that was rebuilt from a job's label, and start this try from it."""
        self._task.save_state(encode(found))
        self._begin(found)

    def forget_job(self, state: TaskState) -> None:
        """Save this state without its job, which can no longer run."""
        self.save(state.updated(job=None, cursor=None))
        self.status = self._watch = self._logged_to = None

    def handle_previous_timeout(self, limit: float, timeout: BaseException) -> None:
        """If the previous try ran out of time, give up its job. Raise ``timeout`` if that error is not retried."""
        before = self._saved
        if not (before and decisions.previous_try_overran(before, self.state, limit)):
            return
        job = self.job
        if job.final or (job.end_state and not job.marked_for_cancel):
            return
        if not job.marked_for_cancel:
            status = known_status(self.client, self.app_id, self._interval)
            if not decisions.cancelled_at_deadline(before, status):
                return
        if self._task.will_retry(timeout, before.try_info):
            self.mark_for_cancel()
            return
        self._log(f"Submitting nothing: try {before.try_info.try_number} ran out of time, which is not retried")
        self.state = self.state.updated(started=before.started)
        raise timeout

    def attach(self, cluster: ClusterRef, handle: str) -> None:
        """Watch a job that another task, or a person, submitted."""
        state = self.state
        if not (state.job and state.job.handle == handle and state.job.try_number == state.try_info.try_number):
            job = SubmittedJob(key=None, handle=handle, submitted=True, **self.origin(cluster))
            self.save(state.updated(job=job, attempts=(), inherited=0, cursor=None))
            self._log(f"Watching {handle}")
        self._task.push_handle(handle)

    def watch(self, timeout: float | None = None) -> JobStatus | None:
        """Log the job's progress until it ends or the timeout passes. Return None if the cluster is not answering."""
        status = None
        for status, lines in follow(self.client, self._current_watch, timeout):
            self.status = status or self.status
            self._log_lines(lines)
        return status

    def poll_once(self) -> JobStatus:
        """Return the status of a job that the task does not wait for. It is SUBMITTED if the cluster does not say."""
        self.status = JobStatus(self._handle, AppState.SUBMITTED, scheduler_id=self.job.scheduler_id)
        with suppress(ClusterUnreachable):
            status = self.client.statuses([self.app_id])[self.app_id]
            self.status = replace(status, state=AppState.SUBMITTED) if status.state == AppState.UNKNOWN else status
        return self.status

    def save_cursor(self, cancel_at: float | None = None) -> dict[str, Any]:
        """Save and return the log cursor, as this try is about to give up its worker."""
        cursor = self._current_watch.cursor
        self.update(cursor=cursor, cancel_at=cancel_at)
        return cursor

    def resume(self, cursor: Mapping[str, Any] | None) -> None:
        """Continue from a trigger's log cursor."""
        if self.state.cancel_at is not None and time.time() < self.state.cancel_at:
            self.update(cancel_at=None)
        self._watch, self._logged_to = None, cursor

    def confirm(self, state: AppState, error: Failure | None) -> JobStatus:
        """Fetch the whole outcome and the last lines of a job that a trigger saw end."""
        self.status = status = decisions.with_confirmed_end(fetch_status(self.client, self.app_id), state, error)
        limit = self.client.cluster.options.outage_limit
        self._log_lines(retry_during_outage(partial(self._current_watch.catch_up, self.client, status), limit))
        return status

    def record_end(self, status: JobStatus, recovery: Recovery | None = None, next_job: NextJob | None = None) -> bool:
        """Save how the job ended, and return whether this try is to resubmit it."""
        state = decisions.after_end(self.state, status)
        again = bool(status.error) and decisions.wants_resubmit(state, recovery)
        if status.host_failures and not self.job.end_state:
            Quarantine(self._task, self.job.cluster, recovery).add(status)
        if again:
            try:
                state = prepare_resubmit(state, status, next_job)
            except ResubmitWouldNotHelp as why:
                self.status = status = with_reason(status, why)
                again = False
        if state.job and state.job.key and status.error and not again:
            # A job that we cancel is not watched any further, so this cancel is a person's.
            by_a_person = status.state == AppState.CANCELLED
            final = by_a_person or not self._task.will_retry(exception_for(status.error, *state.history))
            state = state.updated(job=state.job.updated(final=final))
            if decisions.may_still_run(status):  # Nobody would be watching it.
                self.update(job=self.job.updated(final=final, marked_for_cancel=True))
                self.try_to_cancel(ended=True)
        self.save(state)
        if again and status.error:
            kind = status.error["kind"]
            used = sum(attempt["kind"] == kind for attempt in state.attempts[state.inherited :])
            self._task.count_resubmit(kind, self.job.cluster)
            self._log(f"Resubmitting ({kind}, {used} of {budget(recovery, kind)}): {headline(status.error)}")
        return again

    def outputs(self, log_lines: int) -> dict[str, Any]:
        """Return every output, from the job's last known status."""
        state, job = self.state, self.state.job
        if not (job and job.handle and job.lineage == state.lineage):
            return {**no_outputs(), **_attempts_and_usage(state.attempts)}
        if self.status:
            status = with_logs(self.client, job.handle, self.status)
        else:
            status = JobStatus(job.handle, AppState[job.end_state or "UNKNOWN"], scheduler_id=job.scheduler_id)
        unfinished = [] if job.end_state else [{**status.attempt(), **job.where}]
        return {**status.to_dict(log_lines), **_attempts_and_usage([*state.attempts, *unfinished])}

    def mark_for_cancel(self) -> None:
        """Keep later tries from adopting the job, in case this one dies before it has cancelled it."""
        self.update(job=self.job.updated(marked_for_cancel=True))

    def cancel(self, why: str, timeout: float | None = None) -> None:
        """Cancel the job as this try gives up. If it is not seen to end, log that and leave it to the next try."""
        self._log(f"Cancelling {self.job.name}: {why}")
        status = self.try_to_cancel(timeout=timeout)
        if status:
            self.status = status
            self._log(f"Saw {self.job.name} end")
        self._watch = None  # A signal may have come between its reading lines and their being shown.
        self.log_last_lines(status)
        if status:
            reasons = {**self.state.cancel_reasons, status.handle: why}
            self.save(decisions.after_end(self.state, status).updated(cancel_reasons=reasons))

    def log_last_lines(self, end: JobStatus | None) -> None:
        """Log the last lines of a cancelled job, which nothing watches any more."""
        if self.job.handle and not self.job.end_state and self.job.lineage == self.state.lineage:
            client, watch = self.client, self._current_watch
            with suppress(*OUTAGES):
                self._log_lines(watch.catch_up(client, end) if end else watch.remaining_lines(client))

    def try_to_cancel(self, *, ended: bool = False, timeout: float | None = None) -> JobStatus | None:
        try:
            if not self.job.handle:
                raise ClusterUnreachable("the scheduler has not told its id")
            options = self.client.cluster.options
            timeout = min(options.outage_limit, options.grace_period + _CANCEL_MARGIN) if timeout is None else timeout
            return cancel(self.client, self.app_id, ended=ended, timeout=timeout)
        except Exception as problem:  # The caller has an outcome of its own to report, which this must not hide.
            self._log(f"Did not see {self.job.name} end: {problem}. {ORPHAN_HINT}")
            return None

    @property
    def _handle(self) -> str:
        return str(self.job.handle)

    @property
    def app_id(self) -> str:
        return Handle.parse(self._handle).app_id

    @property
    def _current_watch(self) -> Watch:
        self._watch = self._watch or Watch(self.app_id, self._logged_to or self.state.cursor, interval=self._interval)
        return self._watch

    def origin(self, cluster: ClusterRef) -> dict[str, Any]:
        return {"cluster": cluster, "lineage": self.state.lineage, "try_number": self.state.try_info.try_number}

    def _log_lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._log(line)
        self._logged_to = self._current_watch.cursor

    def update(self, **changes: Any) -> None:
        self.save(self.state.updated(**changes))

    def save(self, state: TaskState) -> None:
        self.state = state
        if state != self._saved:
            self._task.save_state(encode(state))
            before, self._saved = self._saved, state
            if job := (before and before.job) or state.job:
                self._count_ended_jobs(job)

    def _count_ended_jobs(self, job: SubmittedJob) -> None:
        for attempt in (*self.state.cleared, *self.state.attempts):
            if attempt["handle"] not in self._counted:
                self._counted.add(attempt["handle"])
                if not self._is_counted_by_another_task(attempt, job):
                    self._task.count_ended_job(attempt, job.cluster)

    def _is_counted_by_another_task(self, attempt: Mapping[str, Any], job: SubmittedJob) -> bool:
        """The task that submitted a job counts it, unless that task left it to a sensor."""
        if job.key:
            return not self._task.settings.wait_for_completion and attempt in self.state.cleared
        with suppress(TorchXError):
            labels = (manifest["labels"] for manifest in self.client.manifests([self.app_id]))
            return any(SUBMITTER_LABEL in each and "detached" not in each for each in labels)
        return False


def _attempts_and_usage(attempts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {"attempts": list(attempts), "usage": total(attempt.get("usage") for attempt in attempts)}


def no_outputs() -> dict[str, Any]:
    """Return every output, for a task that has no job."""
    return {**JobStatus("", AppState.UNSUBMITTED).to_dict(), "handle": None, "attempts": []}


def fetch_status(client: ClusterClient, app_id: str) -> JobStatus:
    return retry_during_outage(partial(client.statuses, [app_id]), client.cluster.options.outage_limit)[app_id]


def endpoint_digest(client: ClusterClient) -> str:
    """Return a digest of how the connection names its host. The text itself may hold credentials."""
    endpoint = client.cluster.endpoint
    return sha256(f"{endpoint.host or ''}{endpoint.extra.get('ssh_command') or ''}".encode()).hexdigest()[:12]
