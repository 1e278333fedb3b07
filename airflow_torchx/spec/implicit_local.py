"""Keeps a cluster's job off the worker, which is where a job goes when nothing names a scheduler.

Airflow reports a connection as not found while its secrets backend is failing. So a missing ``torchx_default`` is no
proof that the job was meant for the worker.
"""

from torchx.specs import AppDef

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.cluster import Cluster


class ConnectionNotFound(InvalidJob):
    """The job needs a connection that Airflow did not find. Airflow may find it later, so a task is retried."""


def needs_a_cluster(reason: str) -> ConnectionNotFound:
    """Return the error for a job that would run on the worker, though ``reason`` shows that it is a cluster's."""
    return ConnectionNotFound(
        f"{reason}, but no scheduler is named and the connection 'torchx_default' was not found, so the job would run "
        "on this host. Add that connection, or check Airflow's secrets backend if it exists; or pass torchx_conn_id; "
        'or pass scheduler="local" to run here'
    )


def check_gpus(app: AppDef, cluster: Cluster) -> None:
    """Refuse a job that is implicitly local and asks for more GPUs than the worker has."""
    needed = sum(max(role.resource.gpu, 0) * role.num_replicas for role in app.roles)
    if cluster.is_implicitly_local and needed:
        from airflow_torchx.runtime.local_scheduler import gpus

        try:
            gpus(needed)
        except OSError:
            raise needs_a_cluster(f"The job asks for more GPUs ({needed}) than this host has") from None
