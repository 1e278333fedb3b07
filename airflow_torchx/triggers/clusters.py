"""What the triggers of one process share, so that a thousand of them cost a cluster and Airflow little."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import lru_cache
from typing import Any

from airflow_torchx.backends.client import ClusterClient
from airflow_torchx.client.poller import follow_async
from airflow_torchx.client.watcher import Watch
from airflow_torchx.exceptions import ClusterUnreachable, JobOnAnotherHost
from airflow_torchx.hooks.torchx import hook_at
from airflow_torchx.models.options import Options
from airflow_torchx.task.state import ClusterRef
from airflow_torchx.triggers.teams import decrypt_connection

#: Seconds for which a connection is not read again.
_FRESH = 10
#: Seconds after which a cancel is repeated: if it had no effect, and if it failed for the first time.
_CANCEL_AGAIN, _FIRST_PAUSE = 10.0, 1.0

_background: set[asyncio.Task[None]] = set()


async def client_at(place: ClusterRef, connection: str | None) -> ClusterClient:
    """Return a place's backend. ``connection`` is a team's connection, encrypted."""
    return await asyncio.to_thread(_client, place.model_dump_json(), connection, time.monotonic() // _FRESH)


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start work that outlives its trigger."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


async def cancel(
    connect: Callable[[], Awaitable[ClusterClient]], watch: Watch, tell: Callable[[list[str]], Awaitable[None]]
) -> None:
    """Stop a job and see it end, as ``jobs.job.cancel`` does, but in the shared poll and with no thread held.

    The cancel is repeated, whatever goes wrong. At the outage limit, this raises ``ClusterUnreachable``.
    """
    began, limit, pause = time.monotonic(), Options.model_fields["outage_limit"].default, _FIRST_PAUSE
    ending: asyncio.Task[None] | None = None
    try:
        while True:
            try:
                client = await connect()
                limit, threads = client.cluster.options.outage_limit, _stoppers(client.cluster.identity)
                await asyncio.get_running_loop().run_in_executor(threads, client.stop, watch.app_id)
                if not ending or (ending.done() and ending.exception()):
                    ending = asyncio.create_task(_see_end(client, watch, tell))
                await asyncio.wait([ending], timeout=_CANCEL_AGAIN)
                if ending.done():
                    return ending.result()
                problem = "it was cancelled, but runs on"
            except JobOnAnotherHost:
                raise
            except Exception as error:
                problem = str(error) or repr(error)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _CANCEL_AGAIN)
            if time.monotonic() >= began + limit:
                raise ClusterUnreachable(f"gave up after {limit:g} s: {problem}")
    finally:
        if ending:
            ending.cancel()


async def _see_end(client: ClusterClient, watch: Watch, tell: Callable[[list[str]], Awaitable[None]]) -> None:
    async with aclosing(follow_async(client.cluster, watch)) as updates:
        async for update in updates:
            await tell(update.lines)


@lru_cache(maxsize=64)
def _client(place: str, connection: str | None, period: float) -> ClusterClient:
    fields = None if connection is None else decrypt_connection(connection)
    return hook_at(ClusterRef.model_validate_json(place), fields).client


@lru_cache(maxsize=64)
def _stoppers(cluster: str) -> ThreadPoolExecutor:
    """Each cluster has its own, so that one that hangs holds up no other's cancels."""
    return ThreadPoolExecutor(4, thread_name_prefix="torchx-stop")
