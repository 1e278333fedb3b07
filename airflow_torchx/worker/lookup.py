"""Reading a task instance from Airflow's database, for the API server and the command line. No task may do that."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy.exc import SQLAlchemyError

from airflow_torchx._compat import database
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.task.state import STORE_KEY, TaskState, decode

log = logging.getLogger(__name__)


class TaskKey(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int


class TaskRow(NamedTuple):
    #: Airflow's state of the task. It is None before the task is scheduled, and after a clear.
    state: str | None
    task_state: TaskState | None
    #: Why the task state cannot be read. That is not the same as having none.
    error: str | None = None
    #: The team that owns its DAG, if Airflow has teams.
    team: str | None = None

    @property
    def finished(self) -> bool:
        return database.is_finished(self.state)


def look_up(task: TaskKey) -> TaskRow | None:
    """Return the task instance's row, or None if there is no such task instance."""
    found = database.find_task(*task)
    if not found:
        return None
    try:
        task_state = decode(database.task_state(found.scope, STORE_KEY))
    except SQLAlchemyError:
        raise
    except TorchXError as error:
        return TaskRow(found.state, None, str(error))
    except Exception as error:  # A custom backend may raise anything.
        return TaskRow(found.state, None, f"The task state {STORE_KEY!r} cannot be read: {error}")
    return TaskRow(found.state, task_state, team=database.team_of(task.dag_id))


def pushed(task: TaskKey, keys: Iterable[str]) -> dict[str, Any]:
    """Return the task's XComs of those keys. There are none if the XCom backend cannot be read from this host."""
    found = database.find_task(*task)
    try:
        return {key: database.xcom(found.scope, key) for key in keys} if found else {}
    except Exception as error:
        log.warning("The XComs of %s cannot be read: %s", task, error)
        return {}
