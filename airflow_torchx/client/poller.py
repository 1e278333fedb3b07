"""Following jobs from an event loop. Each cluster has one poller, which all its followers share."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor

from airflow_torchx.client.factory import shared_client
from airflow_torchx.client.watcher import Update, Watch, poll_with_others
from airflow_torchx.models.cluster import Cluster

#: A poller rests for at least this many times as long as its last round took, unless a job's interval is shorter.
_REST = 20

_pollers: dict[tuple[asyncio.AbstractEventLoop, str], _Poller] = {}


async def follow_async(cluster: Cluster, watch: Watch) -> AsyncGenerator[Update, None]:
    """Yield each update that has lines, and the last one, in which the job has ended. Close it to leave early.

    ``watch.cursor`` points just past the update that was last yielded.
    """
    key = (asyncio.get_running_loop(), cluster.identity)
    if key not in _pollers:
        _pollers[key] = _Poller(cluster)
    poller = _pollers[key]
    poller.followers += 1
    try:
        while True:
            update = await poller.next_update(watch)
            yield update
            if update.status and update.status.ended:
                return
    finally:
        poller.followers -= 1
        if not poller.followers:
            _pollers.pop(key).close()


class _Poller:
    def __init__(self, cluster: Cluster) -> None:
        self.followers = 0
        self._cluster = cluster
        self._waiting: dict[Watch, asyncio.Future[Update]] = {}
        self._arrived = asyncio.Event()
        # A thread of its own, so that a dead cluster never holds up another.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"torchx-{cluster.scheduler}")
        # A context of its own, or all that it logs would go to the task that came first.
        self._task = contextvars.Context().run(asyncio.create_task, self._run())

    async def next_update(self, watch: Watch) -> Update:
        self._waiting[watch] = asyncio.get_running_loop().create_future()
        self._arrived.set()
        try:
            return await self._waiting[watch]
        finally:
            self._waiting.pop(watch, None)

    def close(self) -> None:
        self._task.cancel()
        self._thread.shutdown(wait=False)

    async def _run(self) -> None:
        while True:
            await self._arrived.wait()
            started = time.monotonic()
            await self._round()
            ended = time.monotonic()
            while (remaining := ended + self._pause(ended - started) - time.monotonic()) > 0:
                await asyncio.sleep(min(remaining, 1))  # A newcomer may want its first answer sooner.
            if not self._waiting:
                self._arrived.clear()

    def _pause(self, last_round: float) -> float:
        rest = _REST * last_round
        return min((max(watch.pause, min(rest, watch.interval)) for watch in self._waiting), default=0.1)

    async def _round(self) -> None:
        waiting = dict(self._waiting)
        results: list[Update | Exception]
        try:
            results = await asyncio.get_running_loop().run_in_executor(self._thread, self._poll, list(waiting))
        except Exception as error:
            results = [error] * len(waiting)
        for future, result in zip(waiting.values(), results, strict=True):
            if future.done():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            elif result.lines or (result.status and result.status.ended):
                future.set_result(result)
        await asyncio.sleep(0)

    def _poll(self, watches: list[Watch]) -> list[Update | Exception]:
        return list(poll_with_others(shared_client(self._cluster), watches))
