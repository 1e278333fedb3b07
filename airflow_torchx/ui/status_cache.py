"""Lets all open pages share the polls of a cluster, and a few threads."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cachetools import LRUCache, TTLCache

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import Manifest

T = TypeVar("T")

#: The scheduler is polled at most once in each period of this many seconds, and once more for a newly opened job.
PERIOD = 3.0
#: Seconds after which the cluster is reported as unreachable.
_TIMEOUT = 20.0


class StatusCache:
    """Caches one cluster's statuses and manifests. Use it from one event loop."""

    def __init__(self, client: ClusterClient, clock: Callable[[], float] = time.monotonic) -> None:
        self.client = client
        self._clock = clock
        # The server's own threads also answer running tasks, and a cluster that hangs must not use those up.
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="torchx-page")
        self._watched: TTLCache[str, None] = TTLCache(4096, 5 * PERIOD, clock)
        self._ended: TTLCache[str, JobStatus] = TTLCache(2048, 300, clock)
        self._manifests: LRUCache[str, Manifest] = LRUCache(2048)
        self._has_folder: TTLCache[str, bool] = TTLCache(256, PERIOD, clock)
        self._poll: asyncio.Task[dict[str, JobStatus]] | None = None
        self._polled: set[str] = set()
        self._polled_in_period = 0.0

    async def run(self, work: Callable[..., T], *args: object) -> T:
        """Run a blocking call to the cluster in a thread, with a timeout."""
        return await _with_timeout(asyncio.wrap_future(self._threads.submit(work, *args)))

    async def manifests(self, app_ids: Sequence[str]) -> dict[str, Manifest]:
        found = {app_id: manifest for app_id in app_ids if (manifest := self._manifests.get(app_id))}
        if missing := [app_id for app_id in app_ids if app_id not in found]:
            found |= {each["app_id"]: each for each in await self.run(self.client.manifests, missing)}
            self._manifests.update(found)
        return found

    async def has_folder(self, app_id: str) -> bool:
        """Return whether the job's files are still there, by reading one. Its status and manifest outlive them."""
        if (found := self._has_folder.get(app_id)) is None:
            found = self._has_folder[app_id] = bool(await self.run(self.client.request, app_id))
        return found

    async def statuses(self, app_ids: Sequence[str]) -> dict[str, JobStatus]:
        found = {app_id: status for app_id in app_ids if (status := self._ended.get(app_id))}
        wanted = set(app_ids) - found.keys()
        while wanted:
            self._watched.update(dict.fromkeys(wanted))
            fresh = self._polled_in_period == self._period() and wanted <= self._polled
            if not self._poll or (self._poll.done() and not fresh):
                self._polled = set(self._watched) - set(self._ended) | wanted
                self._poll = asyncio.create_task(self._fetch(sorted(self._polled)))
            answer = await _with_timeout(asyncio.shield(self._poll))
            found.update({app_id: answer[app_id] for app_id in wanted & answer.keys()})
            wanted -= answer.keys()
        return found

    async def _fetch(self, app_ids: list[str]) -> dict[str, JobStatus]:
        try:
            answer = await asyncio.wrap_future(self._threads.submit(self.client.statuses, app_ids))
        finally:
            self._polled_in_period = self._period()  # A poll that failed is not repeated in the same period either.
        self._ended.update({app_id: status for app_id, status in answer.items() if status.ended and status.exists})
        return answer

    def _period(self) -> float:
        return self._clock() // PERIOD


async def _with_timeout(answer: asyncio.Future[T]) -> T:
    try:
        return await asyncio.wait_for(answer, _TIMEOUT)
    except asyncio.TimeoutError:
        raise ClusterUnreachable(f"no answer in {_TIMEOUT:g} s") from None
