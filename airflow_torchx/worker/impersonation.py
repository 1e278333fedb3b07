"""Tasks that Airflow runs as another user, through ``run_as_user`` or ``[core] default_impersonation``."""

from __future__ import annotations

import os

from airflow.sdk import BaseOperator, conf

from airflow_torchx.models.cluster import Cluster


def why_others_cannot_follow(operator: BaseOperator, cluster: Cluster) -> str | None:
    """Return why the triggerer and the tab cannot see this task's job, or None if they can.

    They run as Airflow's own user, who has another home, another queue and other credentials.
    """
    user = operator.run_as_user or conf.get("core", "default_impersonation", fallback=None)
    # Airflow changes the user with sudo, unless the worker is that user already.
    if not user or os.environ.get("SUDO_USER", user) == user:
        return None
    if cluster.scheduler == "ray" or (cluster.endpoint.host and cluster.endpoint.login):
        return None
    return (
        f"The job belongs to the user {user!r}, so the triggerer and the TorchX tab cannot follow it, and this task "
        "waits on its worker. To change that, give the connection a host and a login"
    )
