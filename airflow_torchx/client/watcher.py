"""Polling any number of jobs for their statuses and logs. Blocking tasks, triggers and sensors all use it."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec

from torchx.specs import AppState

from airflow_torchx.backends import poll_cache
from airflow_torchx.backends.cluster_client import ClusterClient, LogChunk, LogRange
from airflow_torchx.backends.outage_retry import OUTAGES, Outage
from airflow_torchx.client.logs import LogReader
from airflow_torchx.exceptions import ClusterUnreachable, TorchXError
from airflow_torchx.models.status import ENDED, JobStatus
from airflow_torchx.models.verdict import CONFIRM_SECONDS
from airflow_torchx.runtime.record import Manifest, replica_name

P = ParamSpec("P")

CURSOR_VERSION = 1
_MIN_PAUSE, _MIN_PAUSE_AT_THE_END = 0.25, 1.0
#: The least seconds until an estimated start that is logged, and by which it must move to be logged again.
_NEAR, _MOVED = 30, 600
_PENDING = AppState.PENDING.name


class Update(NamedTuple):
    #: None while the cluster does not answer.
    status: JobStatus | None
    #: For the task log: what changed, and the replicas' new lines.
    lines: list[str]


class Watch:
    """One job being followed. ``cursor`` is plain JSON, from which another process can carry on.

    A cursor from a newer release is ignored, and the log is shown from its start.
    """

    def __init__(
        self, app_id: str, cursor: Mapping[str, Any] | None = None, *, interval: float = 10, logs: bool = True
    ) -> None:
        cursor = cursor if cursor and cursor.get("version", CURSOR_VERSION) == CURSOR_VERSION else {}
        self.app_id, self.interval = app_id, interval
        #: Seconds until this job should be polled again.
        self.pause = _MIN_PAUSE
        self._reader = LogReader(app_id, dict(cursor.get("offsets", {}))) if logs else None
        self._events: int = cursor.get("events", 0)
        self._last_logged: str = cursor.get("told", "")
        self._estimate: float = cursor.get("estimate", 0)
        self._changed = time.monotonic()
        self._expected_end = math.inf
        self._outage: Outage | None = None
        #: The elements of an array that have ended, and whose logs have been read since.
        self._finished: set[str] = set()

    @property
    def cursor(self) -> dict[str, Any]:
        offsets = dict(self._reader.offsets) if self._reader else {}
        cursor = {"version": CURSOR_VERSION, "offsets": offsets, "events": self._events, "told": self._last_logged}
        return {**cursor, "estimate": self._estimate} if self._estimate else cursor

    def log_ranges(self, status: JobStatus) -> list[LogRange]:
        started = [replica_name(each["role"], each["replica"]) for each in status.replicas if each["state"] != _PENDING]
        if not status.ended and (skipped := self._finished & _ended_elements(status)):
            started = [name for name in started if name not in skipped]
        return self._reader.log_ranges(started) if self._reader and started else []

    def on_status(self, status: JobStatus, chunks: Sequence[tuple[LogRange, LogChunk]], outage_limit: float) -> Update:
        """Return the update for a poll's answer. A state that stays UNKNOWN counts as an outage, and raises."""
        ended, state = status.ended, status.state.name
        lines = [event["text"] for event in status.events[self._events :]]
        self._events += len(lines)
        self._finished = _ended_elements(status)
        for part, chunk in chunks:
            last = ended or part.replica in self._finished
            if self._reader and (chunk.data or last):
                lines += self._reader.new_lines(part.replica, chunk, last=last)
        summary = f"{state}: {status.reason}" if status.reason else state
        if summary != self._last_logged:
            self._last_logged, self._changed = summary, time.monotonic()
            lines.insert(len(lines) if ended else 0, f"The job is {summary}")
        lines += self._new_estimate(status.estimated_start)
        self.pause = self._next_pause(status.progress["seconds_left"] if status.progress else None)
        if status.state == AppState.UNKNOWN:
            self._outage = self._outage or Outage(max(outage_limit, 2 * CONFIRM_SECONDS))
            self._outage.pause(status.reason)
        else:
            self._outage = None
        return Update(status, lines)

    def _next_pause(self, seconds_left: float | None) -> float:
        """Polls start quick, and slow down while the job stays as it is. They do so once more at a sweep's end."""
        now = time.monotonic()
        if seconds_left is not None and now < self._expected_end:  # An estimate that has passed is not renewed.
            self._expected_end = now + seconds_left
        near_the_end = max(self._expected_end - now, (now - self._expected_end) / 4, _MIN_PAUSE_AT_THE_END)
        return min(self.interval, near_the_end, max(_MIN_PAUSE, (now - self._changed) / 4))

    def _new_estimate(self, start: float | None) -> list[str]:
        """Return a line for the estimated start, unless it is near, or has not moved by much. It moves all the time."""
        wait = (start or 0) - time.time()
        if not start or wait < _NEAR or abs(start - self._estimate) < max(_MOVED, wait / 4):
            return []
        self._estimate = start
        return [f"The scheduler expects the job to start at {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime(start))}"]

    def on_outage(self, problem: TorchXError, outage_limit: float) -> Update:
        """Return the update for a poll that failed, or raise once the outage has passed its limit."""
        self._outage = self._outage or Outage(outage_limit)
        self.pause = self._outage.pause(problem)
        lines = [] if self._last_logged == "unreachable" else [self._outage.notice(problem)]
        self._last_logged = "unreachable"
        return Update(None, lines)

    def catch_up(self, client: ClusterClient, status: JobStatus) -> list[str]:
        """Return the log lines that have not been shown yet, for a status that the caller already has."""
        ranges = self.log_ranges(status)
        chunks = list(zip(ranges, client.read(ranges), strict=True))
        return self.on_status(status, chunks, client.cluster.options.outage_limit).lines

    def remaining_lines(self, client: ClusterClient) -> list[str]:
        """Return the log lines that have not been shown yet, for a caller that gives up and has no status."""
        if not self._reader:
            return []
        names = [name for manifest in client.manifests([self.app_id]) for name in _replica_names(manifest)]
        ranges = self._reader.log_ranges(names)
        chunks = zip(ranges, client.read(ranges), strict=True)
        return [line for part, chunk in chunks for line in self._reader.new_lines(part.replica, chunk, last=True)]


def poll(client: ClusterClient, watches: Sequence[Watch]) -> list[Update | ClusterUnreachable]:
    """Poll once: one batch of statuses, then one of logs. A watch that gives up gets its error as its result."""
    limit = client.cluster.options.outage_limit
    try:
        statuses = client.statuses(list({watch.app_id: None for watch in watches}))
        ranges = [watch.log_ranges(statuses[watch.app_id]) for watch in watches]
        chunks = iter(client.read([part for parts in ranges for part in parts]))
    except OUTAGES as problem:
        return [_caught(watch.on_outage, problem, limit) for watch in watches]
    return [
        _caught(watch.on_status, statuses[watch.app_id], [(part, next(chunks)) for part in parts], limit)
        for watch, parts in zip(watches, ranges, strict=True)
    ]


def poll_with_others(client: ClusterClient, watches: Sequence[Watch]) -> list[Update | ClusterUnreachable]:
    """Poll once, reusing another process's answer if it is younger than half the current poll interval."""
    with poll_cache.answers_up_to(min((min(watch.pause, watch.interval) for watch in watches), default=0) / 2):
        return poll(client, watches)


def follow(client: ClusterClient, watch: Watch, timeout: float | None = None) -> Iterator[Update]:
    """Poll at least once, and until the job has ended or ``timeout`` seconds have passed."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        (update,) = poll_with_others(client, [watch])
        if isinstance(update, ClusterUnreachable):
            raise update
        yield update
        if (update.status and update.status.ended) or time.monotonic() >= deadline:
            return
        del update  # Its lines would double the next poll's memory.
        time.sleep(max(0.0, min(watch.pause, deadline - time.monotonic())))


def known_status(
    client: ClusterClient, app_id: str, interval: float = 10, timeout: float | None = None
) -> JobStatus | None:
    """Poll until the job's state is not UNKNOWN, and return its status. Return None if ``timeout`` passes first."""
    updates = follow(client, Watch(app_id, logs=False, interval=interval), timeout)
    return next((status for status, _ in updates if status and status.state != AppState.UNKNOWN), None)


def _replica_names(manifest: Manifest) -> list[str]:
    replicas = manifest["replicas"]
    if array := manifest.get("array"):
        return [replica_name(replicas[0]["role"], index) for index in array["indices"]]
    return [replica_name(each["role"], each["replica"]) for each in replicas]


def _ended_elements(status: JobStatus) -> set[str]:
    replicas = status.replicas if status.elements else ()
    return {replica_name(each["role"], each["replica"]) for each in replicas if AppState[each["state"]] in ENDED}


def _caught(step: Callable[P, Update], *args: P.args, **kwargs: P.kwargs) -> Update | ClusterUnreachable:
    try:
        return step(*args, **kwargs)
    except ClusterUnreachable as error:
        return error
