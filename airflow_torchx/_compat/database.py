"""Reads Airflow's database and backends for the API server and the command line. A task must not import this."""

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from airflow.configuration import conf
from airflow.models.connection import Connection
from airflow.models.dag import DagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.variable import Variable
from airflow.models.xcom import XComModel
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.execution_time.comms import XComResult
from airflow.sdk.execution_time.context import _get_worker_state_store_backend, _unwrap_external_ref
from airflow.sdk.execution_time.xcom import resolve_xcom_backend
from airflow.secrets.metastore import MetastoreBackend
from airflow.state import TaskScope, get_state_backend
from airflow.utils.session import create_session
from airflow.utils.state import State
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from airflow_torchx.exceptions import TorchXError
from airflow_torchx.task.state import STORE_KEY, TaskState, decode

#: Since Airflow 3.4, the tables address a mapped or looped task instance by region, and have no map index column.
HAS_REGIONS = hasattr(TaskInstance, "region_id")
if HAS_REGIONS:
    from airflow.models.task_coordinates import (  # type: ignore[import-not-found, unused-ignore]
        public_map_index_expression,
    )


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
    #: The operator's name, as Airflow shows it.
    operator: str | None = None
    #: The fields of ``TryInfo`` that Airflow has for the task instance now. They show a clear before the next try.
    counters: Mapping[str, Any] = {}

    @property
    def finished(self) -> bool:
        return self.state in State.finished


def look_up(task: TaskKey) -> TaskRow | None:
    """Return the task instance's row, or None if there is no such task instance."""
    if not (found := _find_task(task)):
        return None
    row, scope = found
    try:
        task_state = decode(_task_state(scope))
    except SQLAlchemyError:
        raise
    except TorchXError as error:
        return row._replace(error=str(error))
    except Exception as error:  # A custom backend may raise anything.
        return row._replace(error=f"The task state {STORE_KEY!r} cannot be read: {error}")
    team = DagModel.get_team_name(task.dag_id) if conf.getboolean("core", "multi_team") else None
    return row._replace(task_state=task_state, team=team)


def read_xcoms(task: TaskKey, keys: Iterable[str]) -> dict[str, Any]:
    """Return the task's XComs of those keys. There are none if the XCom backend cannot be read from this host."""
    if not (found := _find_task(task)):
        return {}
    _, scope = found
    try:
        return {key: _xcom(scope, key) for key in keys}
    except Exception as error:
        log.warning("The XComs of %s cannot be read: %s", task, error)
        return {}


def map_index_column() -> Any:
    """Return a task instance's map index, for a query."""
    return public_map_index_expression(TaskInstance) if HAS_REGIONS else TaskInstance.map_index


def _find_task(task: TaskKey) -> tuple[TaskRow, TaskScope] | None:
    """Return a task instance's row, and the address of its stored values. In a loop, the latest iteration counts."""
    dag_id, run_id, task_id, map_index = task
    names = ("region_index", "region_id") if HAS_REGIONS else ("map_index",)
    columns = ("state", "operator", "custom_operator_name", "try_number", "max_tries", "context_carrier", *names)
    query = (
        select(*(getattr(TaskInstance, name) for name in columns))
        .where(TaskInstance.dag_id == dag_id, TaskInstance.run_id == run_id, TaskInstance.task_id == task_id)
        .where(map_index_column() == map_index)
        .order_by(TaskInstance.id.desc())  # The ids rise with time.
        .limit(1)
    )
    with create_session(scoped=False) as session:
        row = session.execute(query).first()
    if not row:
        return None
    state, class_name, shown_name, try_number, max_tries, carrier, *address = row
    counters = {"try_number": try_number, "max_tries": max_tries, "trace": (carrier or {}).get("traceparent")}
    found = TaskRow(state, None, operator=shown_name or class_name, counters=counters)
    return found, TaskScope(dag_id, run_id, task_id, *address)


def _task_state(scope: TaskScope) -> Any:
    """Return the stored task state as the task itself would get it, or None if there is none."""
    with create_session(scoped=False) as session:
        text = get_state_backend().get(scope, STORE_KEY, session=session)
    return resolved_task_state(json.loads(text) if text else None)


def resolved_task_state(value: Any) -> Any:
    """Return the task state that a stored value is, or refers to."""
    reference = _unwrap_external_ref(value) if isinstance(value, dict) else None
    if not reference:
        return value
    backend = _get_worker_state_store_backend()
    if backend is None:
        raise LookupError("it is kept in the workers' [workers] state_store_backend, which is not set on this host")
    return backend.deserialize_task_state_store_from_ref(reference)


def _xcom(scope: TaskScope, key: str) -> Any:
    """Return an XCom's value, or None. Only a custom backend deserializes it, as that may import what a value names."""
    where: dict[str, Any] = {"map_indexes": scope.map_index}
    if HAS_REGIONS:
        where["region_id"] = vars(scope)["region_id"]
    query = XComModel.get_many(run_id=scope.run_id, key=key, task_ids=scope.task_id, dag_ids=scope.dag_id, **where)
    with create_session(scoped=False) as session:
        value = getattr(session.scalars(query.limit(1)).first(), "value", None)
    return resolved_xcom(key, value)


def resolved_xcom(key: str, value: Any) -> Any:
    """Return the XCom that a stored value is, or refers to."""
    if isinstance(value, str) and value[:1] in '"[{n':  # Some of Airflow's writers encode a value twice.
        with suppress(ValueError):
            value = json.loads(value)
    backend = resolve_xcom_backend()
    if value is None or backend is BaseXCom:
        return value
    return backend.deserialize_value(XComResult(key=key, value=value))


def unreadable_database(error: SQLAlchemyError) -> TorchXError:
    cause = str(error).partition("\n")[0]
    return TorchXError(f"Airflow's database cannot be read ({cause}); run this beside the scheduler")


def get_variable(name: str) -> str | None:
    """Return a Variable from the database, where tasks put it."""
    try:
        return MetastoreBackend().get_variable(name)
    except SQLAlchemyError as error:
        raise unreadable_database(error) from None


def set_variable(name: str, value: str, description: str) -> None:
    Variable.set(name, value, description)


def team_connection(conn_id: str, team: str) -> Connection | None:
    """Return the connection that a task of the team gets under this id, from any secrets backend."""
    with suppress(AirflowNotFoundException):
        return Connection.get_connection_from_secrets(conn_id, team_name=team)
    return None


def stored_connection(conn_id: str) -> Connection | None:
    """Return a connection from the database, which the Task SDK does not ask in a plain script."""
    return MetastoreBackend().get_connection(conn_id)


def connections_like(uri: str) -> list[str]:
    """Return the ids of the stored connections that have the same content as a URI."""

    def content(connection: Connection) -> object:
        return connection.host, connection.port, connection.login, connection.password, connection.extra_dejson

    wanted = Connection(uri=uri)
    with create_session(scoped=False) as session:
        stored = session.scalars(select(Connection).where(Connection.conn_type == wanted.conn_type))
        # A URI does not keep the difference between a blank field and a missing one.
        return sorted(each.conn_id for each in stored if content(Connection(uri=each.get_uri())) == content(wanted))
