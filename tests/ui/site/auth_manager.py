"""Airflow's simple auth manager, with the permissions per DAG that it lacks."""

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class PerDagAuthManager(SimpleAuthManager):
    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if user.username == "outsider" and details and details.id == "training":
            return False
        if user.username == "no_logs" and access_entity == DagAccessEntity.TASK_LOGS:
            return False
        if user.username == "no_xcoms" and access_entity == DagAccessEntity.XCOM:
            return False
        return super().is_authorized_dag(method=method, user=user, access_entity=access_entity, details=details)
