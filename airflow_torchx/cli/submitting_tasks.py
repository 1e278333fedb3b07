"""Finds the task that submitted each job, and whether that task still needs the job."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from sqlalchemy.exc import SQLAlchemyError

from airflow_torchx._compat.database import TaskKey, TaskRow, look_up, unreadable_database
from airflow_torchx.cli.output import one_line, task_name
from airflow_torchx.runtime.record import Manifest


class Owner(NamedTuple):
    task: TaskKey
    #: Whether the task may still ask for the job's outcome.
    needs_job: bool
    #: Why the job is an orphan if it is still live, or None if its task is waiting for it.
    orphan_reason: str | None
    #: The job's files are written, but a limit has kept it out of the queue so far.
    waits_for_room: bool


def owners_of(manifests: Iterable[Manifest]) -> dict[str, Owner]:
    """Return the owners by app id. A job that no task submitted has none."""
    owners, row_of = {}, cache(_look_up_and_warn)
    try:
        for manifest in manifests:
            labels = manifest["labels"]
            if labels.keys() >= set(TaskKey._fields):
                task = TaskKey(labels["dag_id"], labels["run_id"], labels["task_id"], int(labels["map_index"]))
                row = row_of(task)
                needs_job = bool(row and (row.error or not row.finished))
                orphan_reason, job = _orphan_reason(manifest, row), row and row.task_state and row.task_state.job
                waits = bool(job and job.refused and not (job.end_state or orphan_reason))
                owners[manifest["app_id"]] = Owner(task, needs_job, orphan_reason, waits)
    except SQLAlchemyError as error:
        raise unreadable_database(error) from None
    return owners


def _look_up_and_warn(task: TaskKey) -> TaskRow | None:
    row = look_up(task)
    if row and row.error:
        name = f"{task.dag_id}.{task_name(task.task_id, task.map_index)} of {task.run_id}"
        print(one_line(f"Warning: the jobs of {name} count as needed. {row.error}"), file=sys.stderr)
    return row


def _orphan_reason(manifest: Manifest, row: TaskRow | None) -> str | None:
    if row is None:
        return "its task is not in this Airflow"
    job = row.task_state.job if row.task_state else None
    if job and job.handle and not job.handle.endswith(f"/{manifest['app_id']}"):
        return "its task has a newer job"
    if row.state is None:
        return "its task was cleared"
    if row.finished and not (row.state == "success" and manifest["labels"].get("detached")):
        return f"its task ended as {row.state}"
    return None
