"""What the triggers of one process share: each connection as it was last read, and work that outlives them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Coroutine
from functools import lru_cache
from typing import Any

from airflow_torchx.backends.client import ClusterClient
from airflow_torchx.client.factory import shared_client
from airflow_torchx.hooks.torchx import hook_for_cluster
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.task.state import ClusterRef
from airflow_torchx.triggers.teams import decrypt_connection

#: Seconds for which a connection is not read again.
_CONNECTION_TTL = 10

_background: set[asyncio.Task[None]] = set()


def client_for_trigger(ref: ClusterRef, connection: str | None) -> ClusterClient:
    """Return the client of a job's cluster. ``connection`` is a team's connection, encrypted. This blocks."""
    return shared_client(_cluster(ref.model_dump_json(), connection, time.monotonic() // _CONNECTION_TTL))


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start work that outlives its trigger."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


@lru_cache(maxsize=64)
def _cluster(ref: str, connection: str | None, period: float) -> Cluster:
    fields = None if connection is None else decrypt_connection(connection)
    return hook_for_cluster(ClusterRef.model_validate_json(ref), fields).cluster
