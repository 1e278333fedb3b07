"""From a task instance to its jobs and their cluster. Nothing else in a request has a say in that."""

from __future__ import annotations

import threading
from typing import NamedTuple

from cachetools import LRUCache, TTLCache, cached

from airflow_torchx._compat.database import team_connection
from airflow_torchx.backends import canonical_name, client_for
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.hooks.connections import fields_of, not_found
from airflow_torchx.hooks.torchx import hook_at
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import Handle
from airflow_torchx.models.status import Attempt
from airflow_torchx.task.state import ClusterRef
from airflow_torchx.ui.status_cache import StatusCache
from airflow_torchx.worker.lookup import TaskKey, TaskRow

# Whoever may edit a task instance may edit its state too. That must not choose the program that a connection's
# login runs, nor an address for this server to call.
_NOT_FROM_A_TASK = ("python", "dashboard_address")


class JobView(NamedTuple):
    """A task instance and its jobs, oldest first."""

    task: TaskKey
    row: TaskRow
    jobs: list[Attempt]

    @classmethod
    def of(cls, task: TaskKey, row: TaskRow) -> JobView:
        jobs: list[Attempt] = list(row.ledger.attempts) if row.ledger else []
        entry = row.ledger.job if row.ledger else None
        if entry and entry.handle and all(job["handle"] != entry.handle for job in jobs):
            handle, job_id, state = entry.handle, entry.scheduler_id, entry.ending or "UNKNOWN"
            jobs.append(Attempt(handle=handle, scheduler_id=job_id, state=state, kind=None, message=None, host=None))
        return cls(task, row, jobs)

    @property
    def place(self) -> ClusterRef | None:
        return self.row.ledger.job.place if self.row.ledger and self.row.ledger.job else None

    def chosen(self, attempt: int | None) -> int:
        """Return the place of the job that a page asks for. By default, and past the end, it is the latest."""
        return len(self.jobs) - 1 if attempt is None else min(attempt, len(self.jobs) - 1)

    def app_id(self, index: int) -> str | None:
        """Return a job's id, unless it went to another scheduler than the task now uses."""
        handle = Handle.parse(self.jobs[index]["handle"])
        return handle.app_id if self.place and canonical_name(handle.scheduler) == self.place.scheduler else None

    def board(self) -> StatusCache:
        """It blocks, to read the connection."""
        if not self.place:
            raise ClusterUnreachable("the task does not name its cluster just now")
        return _board(_cluster(self.place, self.row.team))


@cached(TTLCache(256, 30), key=lambda place, team: (place.model_dump_json(), team), lock=threading.Lock())
def _cluster(place: ClusterRef, team: str | None) -> Cluster:
    place = place.updated(cfg={key: value for key, value in place.cfg.items() if key not in _NOT_FROM_A_TASK})
    if not (team and place.conn_id):
        return hook_at(place).cluster
    if found := team_connection(place.conn_id, team):
        return hook_at(place, fields_of(place.conn_id, found)).cluster
    raise not_found(place.conn_id)


@cached(LRUCache(32), key=lambda cluster: cluster.identity, lock=threading.Lock())
def _board(cluster: Cluster) -> StatusCache:
    return StatusCache(client_for(cluster))
