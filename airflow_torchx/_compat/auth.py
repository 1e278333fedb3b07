"""The API server's own login and permission checks, for the routes of a plugin."""

from __future__ import annotations

from typing import Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, get_user, requires_access_dag
from fastapi import Request

__all__ = ["GetUserDep", "get_user", "require_task_logs"]


def require_task_logs(request: Request, user: Any, dag_id: str) -> None:
    """Raise a 403 unless the user may read the DAG's task logs."""
    requires_access_dag("GET", DagAccessEntity.TASK_LOGS, dag_id)(request, user)
