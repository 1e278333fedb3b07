"""Where a task's job goes: to the task's own cluster, or else to the first of its ``fallbacks`` that will do."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob, QueueTimeout
from airflow_torchx.models.handle import new_key
from airflow_torchx.models.status import headline
from airflow_torchx.spec.fallbacks import Fallback
from airflow_torchx.task import decisions
from airflow_torchx.task.interface import Task
from airflow_torchx.task.job_manager import JobManager
from airflow_torchx.task.state import ClusterRef

#: Seconds for which a cluster that does not answer is waited for, if there is another to go to.
_SHORT_OUTAGE = 60.0


class Destination(NamedTuple):
    #: 0 for the task's own arguments, and 1 for the first of its fallbacks.
    number: int
    fallback: Fallback
    cluster: ClusterRef
    client: ClusterClient

    @property
    def name(self) -> str:
        where = f"connection {self.cluster.conn_id!r}" if self.cluster.conn_id else self.cluster.scheduler
        return f"fallback {self.number} ({where})" if self.number else where


class Destinations:
    """The task's own cluster, and then those of its fallbacks."""

    def __init__(self, task: Task, jobs: JobManager) -> None:
        self._task, self._jobs = task, jobs
        self._fallbacks = (Fallback(), *task.settings.fallbacks)

    def all(self) -> list[Destination]:
        return [self._find(number) for number in range(len(self._fallbacks))]

    def current(self) -> Destination:
        """Return the destination of the task's latest job."""
        return self._find(min(self._jobs.job.fallback, len(self._fallbacks) - 1))

    def choose(self) -> Destination:
        """Return the destination of the task's job, or else that of a new one. With none left, raise QueueTimeout."""
        jobs = self._jobs
        if not decisions.needs_new_job(jobs.state):
            return self.current()
        first, candidates = decisions.first_fallback(jobs.state), self.all()
        home = decisions.checkpoint_storage(jobs.state)
        # If none has them, the user has pointed the task elsewhere.
        suitable = [each for each in candidates if each.client.cluster.storage == home] or candidates
        problem = headline(jobs.status.error) if jobs.status and jobs.status.error else ""
        for destination in candidates[first:]:
            if destination not in suitable:
                self._task.log(f"Skipping {destination.name}: the run has started, and its checkpoints are elsewhere")
            elif outage := self._outage(destination, is_last=destination is suitable[-1]):
                problem = f"{destination.name} cannot be reached: {outage}"
                self._task.log(f"Sending nothing, as {problem}")
            else:
                if destination.number:
                    self._task.log(f"Going to {destination.name}")
                return destination
        jobs.save(jobs.state)  # Without a state, the retry would send nothing until every cluster had answered.
        remedy = "raise queue_timeout, or add fallbacks"
        if suitable != candidates:
            remedy = "raise queue_timeout, or clear the task to start over without its checkpoints"
        raise QueueTimeout("\n".join([f"{problem}; {remedy}", *jobs.state.history]))

    def _find(self, number: int) -> Destination:
        fallback = self._fallbacks[number]
        with errors_named_for_fallback(number):
            cluster, client = self._task.find_cluster(has_job=self._jobs.may_be_running, fallback=fallback)
        return Destination(number, fallback, cluster, client)

    def _outage(self, destination: Destination, *, is_last: bool) -> ClusterUnreachable | None:
        """Return why a cluster cannot be reached. It is asked first, as a job that was sent holds the task there."""
        client, timeout = destination.client, self._task.settings.queue_timeout
        if (is_last and not timeout) or not (app_id := client.app_id_for(new_key(self._task.name))):
            return None
        limit = min(filter(None, (timeout, None if is_last else _SHORT_OUTAGE)))
        try:
            ask = partial(client.statuses, [app_id])
            retry_during_outage(ask, min(limit, client.cluster.options.outage_limit), first_contact=True)
        except ClusterUnreachable as outage:
            return outage
        return None


@contextmanager
def errors_named_for_fallback(number: int) -> Iterator[None]:
    """Put a fallback's name in front of an ``InvalidJob``'s message."""
    try:
        yield
    except InvalidJob as error:
        if number:
            error.args = (f"fallbacks[{number - 1}]: {error}",)
        raise
