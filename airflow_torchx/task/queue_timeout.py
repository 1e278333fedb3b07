"""Withdraws a job that has not started within the task's ``queue_timeout``."""

import math
import time
from dataclasses import replace
from functools import partial

from torchx.specs import AppState

from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.client.cancel import cancel
from airflow_torchx.exceptions import QueueTimeout
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import failure
from airflow_torchx.task import decisions
from airflow_torchx.task.interface import Task
from airflow_torchx.task.job_manager import JobManager, fetch_status


class StartDeadline:
    """The time by which the task's job must start."""

    def __init__(self, task: Task, jobs: JobManager) -> None:
        self._task, self._jobs = task, jobs

    @property
    def at(self) -> float | None:
        """When the job must have started, in seconds since the epoch. None if it has, or may take any time."""
        job, timeout = self._jobs.job, self._task.settings.queue_timeout
        if not timeout or job.started or job.end_state:
            return None
        return (self._jobs.state.started if job.since is None else job.since) + timeout

    @property
    def seconds_left(self) -> float:
        return math.inf if self.at is None else self.at - time.time()

    def enforce(self, status: JobStatus | None) -> JobStatus | None:
        """Withdraw the job if it is late. Then return its recorded end, which is a ``queue_timeout``."""
        jobs, job = self._jobs, self._jobs.job
        if job.end_state:
            return None
        if job.withdrawn:  # An earlier try died while it was withdrawing the job.
            return self._withdraw(job.withdrawn)
        if self.at is None or (status and status.ended):
            return None
        if status and status.started:
            jobs.update(job=job.updated(started=True))
        elif self.seconds_left <= 0 and not self._was_cancelled_at_a_limit():
            reason = job.refused or (status and status.reason)
            late = f"the job did not start within its queue_timeout of {self._task.settings.queue_timeout:g} s"
            return self._withdraw(f"{late} ({reason})" if reason else late)
        return None

    def _was_cancelled_at_a_limit(self) -> bool:
        """Nothing watches a job that waits for room, and one that a person has cancelled must not go to a fallback."""
        jobs = self._jobs
        return bool(jobs.job.refused) and fetch_status(jobs.client, jobs.app_id).state == AppState.CANCELLED

    def _withdraw(self, why: str) -> JobStatus | None:
        jobs, client = self._jobs, self._jobs.client
        # Without this note, a later try would take the cancel for a person's.
        jobs.update(job=jobs.job.updated(withdrawn=why))
        if retry_during_outage(partial(client.bar_start, jobs.app_id), client.cluster.options.outage_limit):
            self._task.log(f"Withdrawing {jobs.job.name}: {why}")
            status = cancel(client, jobs.app_id)
            if status.state == AppState.CANCELLED or not status.started:
                return self._record(status, why)
        jobs.update(job=jobs.job.updated(withdrawn=None, started=True))
        return None

    def _record(self, status: JobStatus, why: str) -> JobStatus:
        jobs = self._jobs
        if status.started:  # Only a scheduler that cannot bar a start lets it come to this.
            why = "the job started just as it was withdrawn, and was stopped"
            jobs.log_last_lines(status)
        jobs.status = status = replace(status, state=AppState.FAILED, error=failure(QueueTimeout.kind, why))
        job = jobs.job.updated(started=status.started, try_number=jobs.state.try_info.try_number)
        jobs.save(decisions.after_end(jobs.state.updated(job=job), status))
        self._task.log(f"Saw {job.name} end")
        return status
