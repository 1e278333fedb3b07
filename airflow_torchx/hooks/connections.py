"""Looks up a connection from a task, from one of Airflow's services or from a plain script."""

import json
import logging
import os
import re
from contextlib import suppress
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from airflow_torchx._compat.process import started_by_airflow
from airflow_torchx.models.cluster import Endpoint
from airflow_torchx.spec.connection import ConnectionFields, read_connection
from airflow_torchx.spec.implicit_local import ConnectionNotFound

log = logging.getLogger(__name__)


def find_connection(conn_id: str) -> ConnectionFields | None:
    """Return the connection, or None if Airflow does not find it."""
    found: Any
    try:
        found = BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        found = None if started_by_airflow() else _from_database(conn_id)
    return to_connection_fields(conn_id, found) if found else None


def to_connection_fields(conn_id: str, found: Any) -> ConnectionFields:
    """Return the fields of one of Airflow's connections, and have its credentials masked."""
    with suppress(ValueError, AttributeError):  # Extras that are no JSON object are refused where they are read.
        extra = json.loads(found.extra or "{}")
        credentials = {key: value for key, value in extra.items() if key not in ("cfg", "env")}
        if credentials.keys() - {"scheduler"}:
            mask_secret(credentials)
    return ConnectionFields(conn_id, found.host, found.port, found.login, found.password, found.schema, found.extra)


def read_endpoint(conn_id: str) -> Endpoint:
    """Return a connection's address and credentials as they are now."""
    if found := find_connection(conn_id):
        return read_connection(found).endpoint
    raise not_found(conn_id)


def not_found(conn_id: str) -> ConnectionNotFound:
    """Return the error for a missing connection, with the ways to provide it to this process."""
    remedy = "add a connection of type torchx under that id, or check Airflow's secrets backend if it exists"
    if not started_by_airflow():
        remedy += (
            ". A script finds it if it has Airflow's configuration (AIRFLOW_HOME) and can read Airflow's database, "
            f"or if the variable AIRFLOW_CONN_{conn_id.upper()} holds the connection as JSON"
        )
    return ConnectionNotFound(f"torchx_conn_id={conn_id!r} was not found; {remedy}")


def saved_name(conn_id: str) -> str:
    """Return the name by which people know a connection. Airflow's Test button tests a copy under a random id."""
    copy = re.fullmatch("[A-Za-z0-9]{8}", conn_id) and os.environ.get(f"AIRFLOW_CONN_{conn_id.upper()}")
    if not copy:
        return conn_id
    from airflow_torchx._compat.database import connections_like

    try:
        return " or ".join(connections_like(copy)) or conn_id
    except Exception as error:  # A script needs no database.
        log.debug("Airflow's database cannot be asked for the name of %r: %r", conn_id, error)
        return conn_id


def _from_database(conn_id: str) -> Any:
    """Read a connection from Airflow's database, which the Task SDK does not search in a plain script."""
    from airflow_torchx._compat.database import stored_connection

    try:
        return stored_connection(conn_id)
    except Exception as error:  # A script needs no database, and Airflow treats a backend that fails in the same way.
        log.debug("Airflow's database cannot be asked for the connection %r: %r", conn_id, error)
        return None
