"""A task instance as the API server and the command line see it: in Airflow's database, which no task may touch."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from airflow.models.task_state_store import TaskStateStoreModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from airflow.utils.state import State
from sqlalchemy import ColumnElement, select

from airflow_torchx.exceptions import TorchXError
from airflow_torchx.tasks.ledger import STORE_KEY, Ledger, decode


class TaskKey(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int


class TaskRow(NamedTuple):
    #: Airflow's name for it; None before the task is scheduled, and after a clear.
    state: str | None
    ledger: Ledger | None
    #: Why the ledger cannot be read. That is not the same as having none.
    fault: str | None = None

    @property
    def finished(self) -> bool:
        return self.state in State.finished


def look_up(task: TaskKey) -> TaskRow | None:
    """Return None if there is no such task instance."""
    store = TaskStateStoreModel
    with create_session(scoped=False) as session:
        row = session.execute(select(TaskInstance.state).where(*_rows_of(task, TaskInstance))).first()
        stored = session.scalar(select(store.value).where(*_rows_of(task, store), store.key == STORE_KEY))
    if not row:
        return None
    try:
        return TaskRow(row.state, decode(json.loads(stored) if stored else None))
    except TorchXError as error:
        return TaskRow(row.state, None, str(error))
    except ValueError as error:
        return TaskRow(row.state, None, f"The task state {STORE_KEY!r} is not JSON: {error}")


def pushed(task: TaskKey, keys: Iterable[str]) -> dict[str, Any]:
    """Return the task's XComs of those keys, as the plain JSON that the database holds."""
    query = select(XComModel.key, XComModel.value).where(*_rows_of(task, XComModel), XComModel.key.in_(list(keys)))
    with create_session(scoped=False) as session:
        return {key: _plain(value) for key, value in session.execute(query)}


def _rows_of(task: TaskKey, model: type[Any]) -> list[ColumnElement[bool]]:
    return [getattr(model, column) == value for column, value in task._asdict().items()]


def _plain(value: object) -> Any:
    """Some of Airflow's writers encode a value twice. ``XComModel.deserialize_value`` would import what it names."""
    try:
        return json.loads(value) if isinstance(value, str) and value[:1] in '"[{n' else value
    except ValueError:
        return value
