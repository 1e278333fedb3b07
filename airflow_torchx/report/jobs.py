"""Lists the jobs of a period, from what their tasks stored in Airflow's database."""

from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec
from sqlalchemy.exc import SQLAlchemyError

from airflow_torchx._compat.database import TaskKey, unreadable_database
from airflow_torchx._compat.stored_jobs import StoredJobs, stored_since
from airflow_torchx.models.status import ENDED
from airflow_torchx.models.usage import Usage
from airflow_torchx.task.state import LAST_JOB_KEY

_ENDED = {state.name for state in ENDED}


class Job(NamedTuple):
    task: TaskKey
    #: When it ended. Where that is not known, when its task last stored something.
    time: float
    kind: str | None
    host: str | None
    usage: Usage | None

    @property
    def is_measured(self) -> bool:
        return bool(self.usage and self.usage["run_seconds"] is not None)


class _Attempt(msgspec.Struct):
    handle: str
    state: str
    kind: str | None = None
    host: str | None = None
    usage: Usage | None = None
    ended_at: float | None = None


class _LatestJob(msgspec.Struct):
    key: str | None
    handle: str | None
    submitted: bool = False


class _State(msgspec.Struct):
    """The part of a ``TaskState`` that matters here. Validating all of it would take most of the report's time."""

    version: Literal[1] = 1
    job: _LatestJob | None = None
    attempts: list[_Attempt] = []
    cleared: list[_Attempt] = []
    last_job: _Attempt | None = msgspec.field(default=None, name=LAST_JOB_KEY)


def jobs_since(since: datetime, dag_ids: Collection[str] | None) -> tuple[list[Job], int]:
    """Return the jobs, each once, and the number of task states that cannot be read."""
    try:
        rows = stored_since(since, dag_ids)
    except SQLAlchemyError as error:
        raise unreadable_database(error) from None
    states, unreadable = [], 0
    for row in rows:
        try:
            states.append((row, msgspec.convert(row.read(), _State)))
        except Exception:  # Any task may have an XCom of that name.
            unreadable += not row.is_xcom
    # A job belongs to the task that submitted it, though it may be a sensor that saw it end.
    states.sort(key=lambda pair: not (pair[1].job and pair[1].job.key))
    jobs: dict[str, Job] = {}
    for row, state in states:
        for handle, job in _jobs_in(row, state):
            known = jobs.setdefault(handle, job)
            if _completeness(job) > _completeness(known):
                jobs[handle] = job._replace(task=known.task)
    start = since.timestamp()
    return [job for job in jobs.values() if job.time >= start], unreadable


def _completeness(job: Job) -> tuple[bool, float, bool]:
    return job.is_measured, (job.usage and job.usage["run_seconds"]) or 0, bool(job.kind)


def _jobs_in(row: StoredJobs, state: _State) -> Iterator[tuple[str, Job]]:
    stored_at = row.stored_at.timestamp()
    for each in (*state.cleared, *state.attempts):
        usage = each.usage if each.state in _ENDED else None  # An XCom may show a job that was still running.
        yield each.handle, Job(row.task, each.ended_at or stored_at, each.kind, each.host, usage)
    if last := state.last_job:
        yield last.handle, Job(row.task, last.ended_at or stored_at, last.kind, last.host, last.usage)
    if state.job and state.job.handle and state.job.submitted:
        yield state.job.handle, Job(row.task, stored_at, None, None, None)
