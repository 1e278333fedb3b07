"""What the triggers of one process share, so that a thousand of them cost a cluster and Airflow little."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import lru_cache
from typing import Any

from airflow_torchx.jobs.poller import follow_async
from airflow_torchx.jobs.watcher import Watch
from airflow_torchx.schedulers.backend import Backend
from airflow_torchx.schedulers.outage import OUTAGES, Outage
from airflow_torchx.tasks.instance import hook_at
from airflow_torchx.tasks.ledger import Place

#: Seconds for which a connection is not read again.
_FRESH = 10

_background: set[asyncio.Task[None]] = set()


async def backend_at(place: Place) -> Backend:
    return await asyncio.to_thread(lambda: _backend(place.model_dump_json(), time.monotonic() // _FRESH))


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start work that outlives its trigger."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


async def cancel(backend: Backend, watch: Watch, tell: Callable[[list[str]], Awaitable[None]]) -> None:
    """Stop a job and see it end, as ``jobs.job.cancel`` does, but in the shared poll and with no thread held."""
    await _stop(backend, watch.app_id)
    async with aclosing(follow_async(backend.cluster, watch)) as updates:
        async for update in updates:
            await tell(update.lines)


@lru_cache(maxsize=64)
def _backend(place: str, period: float) -> Backend:
    return hook_at(Place.model_validate_json(place))._backend


@lru_cache(maxsize=64)
def _stoppers(cluster: str) -> ThreadPoolExecutor:
    """Each cluster has its own, so that one that hangs holds up no other's cancels."""
    return ThreadPoolExecutor(4, thread_name_prefix="torchx-stop")


async def _stop(backend: Backend, app_id: str) -> None:
    outage, threads = None, _stoppers(backend.cluster.identity)
    while True:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, backend.stop, app_id)
        except OUTAGES as problem:
            outage = outage or Outage(backend.cluster.options.outage_limit)
            await asyncio.sleep(outage.pause(problem))
