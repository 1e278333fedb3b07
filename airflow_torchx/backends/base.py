"""The two halves of a backend: a ``SchedulerClient`` talks to the scheduler, and a ``JobStore`` keeps the job's files.

``client.native.NativeClient`` puts them together, and holds the policy that all schedulers share.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Generic, TypeVar

from airflow_torchx.backends.cluster_client import LogChunk, LogRange, newest_job
from airflow_torchx.backends.file_source import FileSource
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.options import Options
from airflow_torchx.models.verdict import Observation
from airflow_torchx.runtime.event_files import Events, Positions
from airflow_torchx.runtime.record import Manifest

#: What a scheduler lists under one app id.
Listed = TypeVar("Listed")


class JobStore(ABC, Generic[Listed]):
    """Reads and writes the files of jobs: their plans, records, logs and markers."""

    @abstractmethod
    def read_records(self, app_ids: Sequence[str], listed: Mapping[str, Listed]) -> dict[str, Observation]:
        """Read the jobs' records in one batch. The scheduler's listing tells which of them can have changed."""

    @abstractmethod
    def look_up(self, app_id: str) -> Observation:
        """Return what earlier submissions of this app id have left, bypassing any cache."""

    @abstractmethod
    def read_logs(self, ranges: Sequence[LogRange]) -> list[LogChunk]:
        """Read parts of logs, as ``ClusterClient.read`` describes."""

    @abstractmethod
    def read_events(self, app_id: str, positions: Positions, *, search: bool, ended: bool) -> Events:
        """See ``ClusterClient.read_events``."""

    @abstractmethod
    def manifests(self, app_ids: Sequence[str] | None = None) -> list[Manifest]:
        """Return the manifests of these jobs, or of all jobs."""

    @abstractmethod
    def request(self, app_id: str) -> str | None:
        """Return what the scheduler was sent, with secrets masked."""

    @abstractmethod
    def withdraw(self, app_id: str, why: str) -> None:
        """Write the ``withdrawn`` marker, so that a job that starts late exits at once. An existing marker is kept."""

    @abstractmethod
    def bar_start(self, app_id: str) -> bool:
        """See ``ClusterClient.bar_start``."""

    @abstractmethod
    def file_source(self, app_id: str, find_hosts: Callable[[], set[str]]) -> FileSource:
        """Return the reader of what a job has written. Only one for hosts with separate disks calls ``find_hosts``."""

    def latest_job(self, task: str) -> Manifest | None:
        """Return the manifest of the newest job whose ``TASK_LABEL`` is ``task``."""
        return newest_job(self.manifests(), task)

    def submit_lock(self, app_id: str) -> AbstractContextManager[object]:
        """Keep other submitters of this app id waiting. This only avoids a duplicate in the queue.

        It is the leader's claim that guarantees that the program runs once.
        """
        return nullcontext()

    def remove_secrets(self, finished: Sequence[Observation]) -> None:
        """Delete the secrets of jobs that cannot run again. This never raises."""


class SchedulerClient(ABC, Generic[Listed]):
    """Submits, lists and cancels jobs on one scheduler. A job's name there is its app id."""

    #: The class that reads this scheduler's ``cfg``.
    options_type: ClassVar[type[Options]]
    #: Where this scheduler's jobs keep their files.
    store: JobStore[Listed]

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    @abstractmethod
    def preview(self, job: JobSpec, key: str) -> str:
        """Return what ``submit`` would send, with secrets masked, or raise ``InvalidJob``."""

    @abstractmethod
    def submit(self, job: JobSpec, key: str) -> str:
        """Put the job's files in the store, queue the job, and return the scheduler's id for it.

        Raise ``InvalidJob`` or ``DiskFull`` only if nothing was queued, and ``ClusterUnreachable`` if it may have been.
        After ``QueueFull``, the same key is submitted again.
        """

    @abstractmethod
    def list_jobs(self, app_ids: Sequence[str]) -> Mapping[str, Listed]:
        """Return what the scheduler lists for these jobs. A job that others submitted goes by the scheduler's id."""

    @abstractmethod
    def add_states(self, observations: Mapping[str, Observation], listed: Mapping[str, Listed]) -> None:
        """Set each observation's ``scheduler_state``, from the listing or else from the scheduler's history."""

    @abstractmethod
    def cancel(self, app_id: str) -> None:
        """Have the scheduler end every job of this name. It is no error if there is none."""

    def counted_jobs(self) -> dict[str, bool]:
        """See ``ClusterClient.counted_jobs``."""
        return {}

    def asks_for_memory(self, job: JobSpec) -> bool:
        """Return whether the job names an amount of memory, in its roles or in the scheduler's own options."""
        return job.asks_for_memory

    def default_memory(self, scheduler_id: str) -> str | None:
        """Return ``MoreMemory.default`` for a job that has just ended, if the scheduler tells."""
        return None

    def has_memory_for(self, job: JobSpec) -> bool:
        """Return whether the cluster could give the job its memory, were it idle. Nothing is queued."""
        return True

    def cannot_run_again(self, ended: Observation) -> bool:
        """Return whether an ended job is over for good. One that is only lost may be in another cluster's queue."""
        return bool(ended.scheduler_state or ended.withdrawn or ended.has_outcome)

    def local_host_for(self, app_id: str) -> str | None:
        """See ``ClusterClient.local_host_for``."""
        return None

    def check_host(self, app_id: str, host: str | None) -> None:
        """See ``ClusterClient.check_host``."""
