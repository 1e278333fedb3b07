"""Waiting for room under a scheduler's limit on queued jobs.

Only a submission shows whether there is room, so the waiting tasks of a host take turns. There is one turn for each
job that leaves the queue, and a few more now and then, as others' jobs may count too and a limit may be raised. However
many tasks wait, the scheduler sees one listing in each interval.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from weakref import WeakValueDictionary

from airflow_torchx.backends import poll_cache
from airflow_torchx.backends.cluster_client import ClusterClient, Submission
from airflow_torchx.backends.outage_retry import OUTAGES, outage_too_long
from airflow_torchx.exceptions import QueueFull
from airflow_torchx.models.job_spec import JobSpec

log = logging.getLogger(__name__)

#: In intervals: how often there are extra turns, and how long a count is good for once nobody waits.
_EXTRA_EVERY, _FORGET_AFTER = 6, 30
#: The most turns for the jobs that had ended before the first listing. They may have ended long ago.
_FIRST_TURNS = 5

#: The lock at which an event loop's tasks wait, for each cluster.
_locks: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = WeakValueDictionary()


@dataclass
class Turns:
    """How many waiting tasks may try to submit now."""

    left: int = 0
    #: The last listing, as ``ClusterClient.counted_jobs`` gives it.
    jobs: dict[str, bool] = field(default_factory=dict)
    listed_at: float | None = None
    #: When there were last extra turns, and how many jobs counted then.
    extra_at: float = 0.0
    extra_count: int = 0
    #: Why the last listing failed, if it did, and since when they have.
    outage: str | None = None
    outage_since: float = 0.0

    def update(self, jobs: Mapping[str, bool], now: float, interval: float) -> None:
        """Add the turns that follow from a new listing."""
        count = sum(jobs.values())
        if self._is_stale(now, interval):
            self.left, self.extra_at, self.extra_count = min(len(jobs) - count, _FIRST_TURNS), now, count
        else:
            # A short job may have come and gone since the last listing.
            self.left += sum(self.jobs.get(job, True) and not jobs.get(job) for job in {*self.jobs, *jobs})
        if now - self.extra_at >= _EXTRA_EVERY * interval:
            # If the queue has grown since the last ones, there may be much more room.
            self.left += 1 + 2 * max(0, count - self.extra_count)
            self.extra_at, self.extra_count = now, count
        self.jobs, self.listed_at, self.outage = dict(jobs), now, None

    def note_outage(self, problem: str, now: float, interval: float) -> None:
        if not self.outage or self._is_stale(now, interval):
            self.outage_since = now
        self.listed_at, self.outage = now, problem

    def take(self) -> bool:
        if self.outage or not self.left:
            return False
        self.left -= 1
        return True

    def _is_stale(self, now: float, interval: float) -> bool:
        return self.listed_at is None or not 0 <= now - self.listed_at <= _FORGET_AFTER * interval


def take_turn(client: ClusterClient, interval: float) -> bool:
    """Return whether the caller may try to submit now. Raise ``ClusterUnreachable`` after the outage limit."""
    with poll_cache.shared_state(client.cluster, "turns to submit") as state:
        if state is None:
            return True
        turns, now = Turns(**state), time.time()
        if turns.listed_at is None or not 0 <= now - turns.listed_at < interval:
            try:
                with poll_cache.answers_up_to(interval / 2):
                    turns.update(client.counted_jobs(), now, interval)
            except OUTAGES as problem:
                turns.note_outage(str(problem), time.time(), interval)
        has_turn = turns.take()
        state.update(asdict(turns))
    if turns.outage and (lasted := now - turns.outage_since) >= client.cluster.options.outage_limit:
        raise outage_too_long(turns.outage, lasted)
    return has_turn


def wait_for_turn(client: ClusterClient, interval: float, timeout: float) -> None:
    """Return when the caller may try to submit again, or once the timeout has passed."""
    deadline = time.monotonic() + timeout
    while True:
        time.sleep(max(0.0, min(interval, deadline - time.monotonic())))
        if time.monotonic() >= deadline or take_turn(client, interval):
            return


async def wait_for_turn_async(client: ClusterClient, interval: float) -> None:
    """Return when the caller may try to submit again. Callers are served in order, and only the first one polls."""
    async with _locks.setdefault((asyncio.get_running_loop(), client.cluster.identity), asyncio.Lock()):
        while not await asyncio.to_thread(take_turn, client, interval):
            await asyncio.sleep(interval)


def start_when_there_is_room(client: ClusterClient, job: JobSpec, key: str, interval: float = 10) -> Submission:
    """Submit a job for a caller that has no task state, and so can only block."""
    while True:
        try:
            return client.start(job, key)
        except QueueFull as limit:
            log.info("Waiting for room in the queue: %s", limit)
            wait_for_turn(client, interval, float("inf"))
