"""Reads all instances of a mapped task from Airflow's database. A task must not import this."""

from typing import Any, NamedTuple

from airflow.models.renderedtifields import RenderedTaskInstanceFields
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_torchx._compat.database import TaskKey, map_index_column


class MappedInstance(NamedTuple):
    key: TaskKey
    state: str | None
    try_number: int
    #: Its rendered arguments, with secrets masked. Airflow keeps them from its start, for a DAG's recent runs.
    fields: dict[str, Any]


def mapped_instances(task: TaskKey) -> list[MappedInstance]:
    """Return every instance of the task in its DAG run, by map index."""
    index = map_index_column()
    query = (
        select(index, TaskInstance.state, TaskInstance.try_number, RenderedTaskInstanceFields.rendered_fields)
        .select_from(TaskInstance)
        .outerjoin(TaskInstance.rendered_task_instance_fields)
        .where(TaskInstance.dag_id == task.dag_id, TaskInstance.run_id == task.run_id)
        .where(TaskInstance.task_id == task.task_id, index >= 0)
        .order_by(TaskInstance.id)  # The ids rise with time, so the latest of an index counts.
    )
    with create_session(scoped=False) as session:
        latest = {number: rest for number, *rest in session.execute(query)}
    return [
        MappedInstance(task._replace(map_index=number), state, try_number, fields or {})
        for number, (state, try_number, fields) in sorted(latest.items())
        if state != "removed"
    ]
