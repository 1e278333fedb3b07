"""How a trigger gets its job's connection.

With ``[core] multi_team``, Airflow 3.3 looks up a trigger's connections as if its task had no team. So a team's trigger
gets the connection among its arguments. Airflow stores those as plain text, which is why we encrypt it.
"""

import json
import time
from dataclasses import asdict
from functools import lru_cache

from airflow.sdk.log import mask_secret

from airflow_torchx._compat import secrets
from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.factory import shared_client
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.hooks.connections import to_connection_fields
from airflow_torchx.hooks.torchx import hook_for_cluster
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.spec import ConnectionFields
from airflow_torchx.task.state import ClusterRef

#: Seconds for which a connection is not read again.
_CONNECTION_TTL = 10


def client_for_trigger(ref: ClusterRef, connection: str | None) -> ClusterClient:
    """Return the client of a job's cluster. ``connection`` is a team's connection, encrypted. This blocks."""
    return shared_client(_cluster(ref.model_dump_json(), connection, time.monotonic() // _CONNECTION_TTL))


@lru_cache(maxsize=64)
def _cluster(ref: str, connection: str | None, period: float) -> Cluster:
    fields = None if connection is None else _decrypt_connection(connection)
    return hook_for_cluster(ClusterRef.model_validate_json(ref), fields).cluster


def encrypt_connection(connection: ConnectionFields) -> str:
    """Return the connection in encrypted form. The text is empty if this worker has no Fernet key."""
    return secrets.encrypt(json.dumps(asdict(connection))) or ""


def _decrypt_connection(token: str) -> ConnectionFields:
    """Return the connection that a worker encrypted, and have its credentials masked."""
    try:
        connection = ConnectionFields(**json.loads(secrets.decrypt(token)))
    except Exception:
        remedy = "give the workers and the triggerer the same [core] fernet_key"
        raise TorchXError(f"The triggerer cannot read the team's connection; {remedy}") from None
    if connection.password:
        mask_secret(connection.password)
    return to_connection_fields(str(connection.conn_id), connection)
