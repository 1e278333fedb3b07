"""The API server's own login and permission checks, for the routes of a plugin."""

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, get_user, requires_access_dag
from fastapi import HTTPException, Request

__all__ = ["Viewer", "get_user"]


class Viewer:
    """What the user behind a request may read. It is a FastAPI dependency, and its methods block."""

    def __init__(self, request: Request, user: GetUserDep) -> None:
        self._request, self._user = request, user

    def require_logs(self, dag_id: str) -> None:
        """Raise a 403 unless the user may read the DAG's task logs."""
        requires_access_dag("GET", DagAccessEntity.TASK_LOGS, dag_id)(self._request, self._user)

    def may_read_xcoms(self, dag_id: str) -> bool:
        try:
            requires_access_dag("GET", DagAccessEntity.XCOM, dag_id)(self._request, self._user)
        except HTTPException:
            return False
        return True

    def readable_dags(self) -> set[str]:
        return get_auth_manager().get_authorized_dag_ids(user=self._user, method="GET")
