"""Finds a task instance's jobs and their cluster from its task state. A request cannot choose either."""

from __future__ import annotations

import threading
from typing import NamedTuple, cast

from cachetools import LRUCache, TTLCache, cached
from torchx.specs import AppState

from airflow_torchx._compat.database import TaskKey, TaskRow, team_connection
from airflow_torchx.backends import canonical_name
from airflow_torchx.client.factory import shared_client
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.hooks.connections import not_found, to_connection_fields
from airflow_torchx.hooks.torchx import hook_for_cluster
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import Handle
from airflow_torchx.models.status import Attempt, JobStatus
from airflow_torchx.task.decisions import was_cleared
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
            state = AppState[latest.end_state or ("PENDING" if latest.refused else "UNKNOWN")]
            unfinished = JobStatus(latest.handle, state, scheduler_id=latest.scheduler_id).attempt()
            jobs.append(cast(Attempt, {**unfinished, **latest.where}))
        return cls(task, row, jobs, latest)

    def job_index(self, attempt: int | None) -> int:
        """Return the index of the job that a page asks for. By default, and past the end, it is the latest job's."""
        return len(self.jobs) - 1 if attempt is None else min(attempt, len(self.jobs) - 1)

    @property
    def is_cleared(self) -> bool:
        """Whether the task was cleared after these jobs, and has submitted none since."""
        state = self.row.task_state
        if not state:
            return False
        outlived = self.latest is not None and self.latest.lineage != state.lineage
        return outlived or was_cleared(state.try_info, state.try_info.updated(**self.row.counters))

    @property
    def only_watches(self) -> bool:
        """Whether the task is a sensor, whose job someone else submitted."""
        return self.latest is not None and self.latest.key is None

    def app_id(self, index: int) -> str:
        return Handle.parse(self.jobs[index]["handle"]).app_id

    def refusal(self, index: int) -> str | None:
        """Return why the scheduler has no room for a job, if the task waits for that."""
        latest = self.latest
        waits = latest and latest.handle == self.jobs[index]["handle"] and not (latest.submitted or latest.end_state)
        return latest.refused if latest and waits else None

    def cancel_reason(self, index: int) -> str | None:
        """Return why the task itself cancelled a job, if it did."""
        job, state = self.jobs[index], self.row.task_state
        return state.cancel_reasons.get(job["handle"]) if state and job["state"] == "CANCELLED" else None

    def cluster(self, index: int) -> ClusterRef | None:
        """Return where a job went. Release 0.1.0 kept that only for the latest, which stands for its scheduler."""
        handle = self.jobs[index]["handle"]
        if self.row.task_state and (ref := self.row.task_state.cluster_of(handle)):
            return ref
        scheduler = canonical_name(Handle.parse(handle).scheduler)
        return self.latest.cluster if self.latest and self.latest.cluster.scheduler == scheduler else None

    def locate(self, index: int) -> tuple[StatusCache, str]:
        """Return the status cache of a job's cluster, and its app id. This blocks while it reads the connection."""
        if not (ref := self.cluster(index)):
            raise ClusterUnreachable("the task does not name this job's cluster")
        return _status_cache(shared_client(_cluster(ref, self.row.team))), self.app_id(index)


@cached(TTLCache(256, 30), key=lambda ref, team: (ref.model_dump_json(), team), lock=threading.Lock())
def _cluster(ref: ClusterRef, team: str | None) -> Cluster:
    ref = ref.updated(cfg={key: value for key, value in ref.cfg.items() if key not in _UNTRUSTED_OPTIONS})
    if not (team and ref.conn_id):
        return hook_for_cluster(ref).cluster
    if found := team_connection(ref.conn_id, team):
        return hook_for_cluster(ref, to_connection_fields(ref.conn_id, found)).cluster
    raise not_found(ref.conn_id)
