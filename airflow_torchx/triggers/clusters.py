"""What the triggers of one process share, so that a thousand of them cost a cluster and Airflow little."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.schedulers.backend import Backend
from airflow_torchx.schedulers.outage import Outage
from airflow_torchx.tasks.instance import hook_at
from airflow_torchx.tasks.ledger import Place

#: Seconds for which a connection is not read again.
_FRESH = 10

_stoppers = ThreadPoolExecutor(8, thread_name_prefix="torchx-stop")
_stopping: set[asyncio.Task[None]] = set()


async def backend_at(place: Place) -> Backend:
    return await asyncio.to_thread(lambda: _backend(place.model_dump_json(), time.monotonic() // _FRESH))


async def stop(backend: Backend, app_id: str) -> None:
    """Ask the cluster to stop a job. Airflow gives ``on_kill`` 30 s; this carries on after that, through an outage."""
    task = asyncio.create_task(_stop(backend, app_id))
    _stopping.add(task)
    task.add_done_callback(_stopping.discard)
    await asyncio.shield(task)


@lru_cache(maxsize=64)
def _backend(place: str, period: float) -> Backend:
    return hook_at(Place.model_validate_json(place))._backend


async def _stop(backend: Backend, app_id: str) -> None:
    outage = None
    while True:
        try:
            return await asyncio.get_running_loop().run_in_executor(_stoppers, backend.stop, app_id)
        except ClusterUnreachable as problem:
            outage = outage or Outage(backend.cluster.options.outage_limit)
            await asyncio.sleep(outage.pause(problem))
