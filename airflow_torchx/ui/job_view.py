"""Finds a task instance's jobs and their cluster from its task state. A request cannot choose either."""

from __future__ import annotations

import threading
from typing import NamedTuple

from cachetools import LRUCache, TTLCache, cached

from airflow_torchx._compat.database import TaskKey, TaskRow, team_connection
from airflow_torchx.backends import canonical_name
from airflow_torchx.client.factory import shared_client
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.hooks.connections import not_found, to_connection_fields
from airflow_torchx.hooks.torchx import hook_for_cluster
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import Handle
from airflow_torchx.models.status import Attempt
from airflow_torchx.task.state import ClusterRef, SubmittedJob
from airflow_torchx.ui.status_cache import StatusCache

# Whoever may edit a task instance may edit its state too. That must not choose the program that a connection's
# login runs, nor an address for this server to call.
_UNTRUSTED_OPTIONS = ("python", "dashboard_address")

#: Returns the one status cache of a client.
_status_cache = cached(LRUCache(32), lock=threading.Lock())(StatusCache)


class JobView(NamedTuple):
    """A task instance and its jobs, oldest first."""

    task: TaskKey
    row: TaskRow
    jobs: list[Attempt]
    latest: SubmittedJob | None

    @classmethod
    def of(cls, task: TaskKey, row: TaskRow) -> JobView:
        jobs: list[Attempt] = list(row.task_state.attempts) if row.task_state else []
        latest = row.task_state.job if row.task_state else None
        if latest and latest.handle and all(job["handle"] != latest.handle for job in jobs):
            handle, job_id, state = latest.handle, latest.scheduler_id, latest.end_state or "UNKNOWN"
            jobs.append(Attempt(handle=handle, scheduler_id=job_id, state=state, kind=None, message=None, host=None))
        return cls(task, row, jobs, latest)

    def job_index(self, attempt: int | None) -> int:
        """Return the index of the job that a page asks for. By default, and past the end, it is the latest job's."""
        return len(self.jobs) - 1 if attempt is None else min(attempt, len(self.jobs) - 1)

    def app_id(self, index: int) -> str | None:
        """Return a job's app id, or None if it went to a different scheduler from the task's latest job."""
        handle = Handle.parse(self.jobs[index]["handle"])
        same_scheduler = self.latest and canonical_name(handle.scheduler) == self.latest.cluster.scheduler
        return handle.app_id if same_scheduler else None

    def status_cache(self) -> StatusCache:
        """Return the cluster's status cache. This blocks while it reads the connection."""
        if not self.latest:
            raise ClusterUnreachable("the task does not name its cluster just now")
        return _status_cache(shared_client(_cluster(self.latest.cluster, self.row.team)))


@cached(TTLCache(256, 30), key=lambda ref, team: (ref.model_dump_json(), team), lock=threading.Lock())
def _cluster(ref: ClusterRef, team: str | None) -> Cluster:
    ref = ref.updated(cfg={key: value for key, value in ref.cfg.items() if key not in _UNTRUSTED_OPTIONS})
    if not (team and ref.conn_id):
        return hook_for_cluster(ref).cluster
    if found := team_connection(ref.conn_id, team):
        return hook_for_cluster(ref, to_connection_fields(ref.conn_id, found)).cluster
    raise not_found(ref.conn_id)
