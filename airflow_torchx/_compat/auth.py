"""The API server's own login and permission checks, for the routes of a plugin."""

from collections.abc import Callable

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, get_user, requires_access_dag
from fastapi import Request

__all__ = ["get_user", "log_authorizer"]


def log_authorizer(request: Request, user: GetUserDep) -> Callable[[str], None]:
    """Return a function that takes a DAG id, and raises a 403 unless the user may read that DAG's task logs."""
    return lambda dag_id: requires_access_dag("GET", DagAccessEntity.TASK_LOGS, dag_id)(request, user)
