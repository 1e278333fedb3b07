"""Reads what all tasks have stored about their jobs, in two queries. A task must not import this."""

import json
from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from airflow.models.task_state_store import TaskStateStoreModel
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import and_, exists, or_, select

from airflow_torchx._compat.database import HAS_REGIONS, TaskKey, resolved_task_state, resolved_xcom
from airflow_torchx.task.state import LAST_JOB_KEY, STORE_KEY


class StoredJobs(NamedTuple):
    task: TaskKey
    stored_at: datetime
    key: str
    value: Any

    @property
    def is_xcom(self) -> bool:
        return self.key in ("attempts", LAST_JOB_KEY)

    def read(self) -> Any:
        """Return the task state, or the XCom in the same shape. A custom backend may raise anything."""
        if self.is_xcom:
            return {self.key: resolved_xcom(self.key, self.value)}
        return resolved_task_state(json.loads(self.value))


def stored_since(since: datetime, dag_ids: Collection[str] | None) -> list[StoredJobs]:
    """Return the task states that changed since then, and the XComs that add to them.

    ``attempts`` stands in for a state that the site has cleared on success, or keeps outside the database.
    """
    state: Any = TaskStateStoreModel
    xcom: Any = XComModel
    index = state.region_index if HAS_REGIONS else state.map_index
    is_ours = or_(state.key == STORE_KEY, state.key.startswith(f"{STORE_KEY}:"))
    states = select(state.dag_id, state.run_id, state.task_id, index, state.updated_at, state.key, state.value)
    states = states.where(is_ours, state.updated_at >= since)
    same_task = state.dag_run_id == xcom.dag_run_id, state.task_id == xcom.task_id, index == xcom.map_index
    xcoms = select(xcom.dag_id, xcom.run_id, xcom.task_id, xcom.map_index, xcom.timestamp, xcom.key, xcom.value)
    stands_in = and_(xcom.key == "attempts", ~exists().where(*same_task, is_ours))
    xcoms = xcoms.where(or_(stands_in, xcom.key == LAST_JOB_KEY), xcom.timestamp >= since)
    # The DAGs are not part of the query, as a database takes only so many parameters.
    wanted = None if dag_ids is None else set(dag_ids)
    with create_session(scoped=False) as session:
        return [
            StoredJobs(TaskKey(*task), stored_at, key, value)
            for query in (states, xcoms)
            for *task, stored_at, key, value in session.execute(query)
            if wanted is None or task[0] in wanted
        ]


def states_that_name(handle: str) -> list[Any]:
    """Return the task states in which a job's handle occurs. Those that a custom backend keeps are not searched."""
    state: Any = TaskStateStoreModel
    query = select(state.value).where(state.key.startswith(STORE_KEY), state.value.contains(handle, autoescape=True))
    with create_session(scoped=False) as session:
        return [json.loads(value) for value in session.scalars(query)]
