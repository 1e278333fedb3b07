"""A team's connection, on its way from a worker to a trigger.

With ``[core] multi_team``, Airflow 3.3 looks up a trigger's connections as if its task had no team. So the trigger gets
the connection among its arguments. Airflow stores those as plain text, which is why we encrypt it.
"""

from __future__ import annotations

import json
from dataclasses import asdict

from airflow.sdk.log import mask_secret

from airflow_torchx._compat import secrets
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.hooks.connections import to_connection_fields
from airflow_torchx.spec import ConnectionFields


def encrypt_connection(connection: ConnectionFields) -> str:
    """Return the connection in encrypted form. The text is empty if this worker has no Fernet key."""
    return secrets.encrypt(json.dumps(asdict(connection))) or ""


def decrypt_connection(token: str) -> ConnectionFields:
    """Return the connection that a worker encrypted, and have its credentials masked."""
    try:
        connection = ConnectionFields(**json.loads(secrets.decrypt(token)))
    except Exception:
        remedy = "give the workers and the triggerer the same [core] fernet_key"
        raise TorchXError(f"The triggerer cannot read the team's connection; {remedy}") from None
    if connection.password:
        mask_secret(connection.password)
    return to_connection_fields(str(connection.conn_id), connection)
