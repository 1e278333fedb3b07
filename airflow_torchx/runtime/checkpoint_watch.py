"""Whether and when a job changed its checkpoint folder, as its leader sees it."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from airflow_torchx.runtime import uncached

MAX_FILES = 20_000
#: The fewest seconds between two scans, and the pause for each second that a scan takes. A job that is ending may be
#: killed at any moment, so it is scanned more often.
_PACE, _PACE_AT_THE_END = (60, 100), (2, 10)
#: Seconds for which a job's start and its end wait for a scan.
_SCAN_WAIT = 5


class Scan(NamedTuple):
    #: It changes when a file does, and is None if the folder holds no file.
    digest: int | None
    is_whole: bool
    #: The newest modification time, by the file server's clock.
    newest: float
    #: When the scan began, by this host's clock.
    began: float


class CheckpointWatch:
    """Scans the folder in a thread of its own, as the shared disk may hang."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.expanduser(folder)
        #: When this run last changed the folder, by this host's clock.
        self.changed_at: float | None = None
        #: Whether the job changed it before the scheduler requeued it.
        self.progressed_earlier = False
        #: The leader sets this while the replicas are being stopped.
        self.is_ending = False
        self._saw_the_end = False
        self._has_scanned, self._finished = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    @property
    def made_progress(self) -> bool | None:
        """Whether the job changed the folder. It is None if the folder is unused, or a change may have been missed."""
        if self.changed_at is not None or self.progressed_earlier:
            return True
        return False if self._saw_the_end else None

    def start(self) -> None:
        """Scan for the first time, before the replicas start."""
        self._thread.start()
        self._has_scanned.wait(_SCAN_WAIT)

    def note_progress(self) -> None:
        """Count work that was saved elsewhere as a change."""
        self.changed_at = time.time()

    def finish(self) -> None:
        """Scan for the last time, once the replicas have ended."""
        self._finished.set()
        if self._thread.is_alive():
            self._thread.join(_SCAN_WAIT)

    def _watch(self) -> None:
        before, is_last = scan(self._folder), False
        self._has_scanned.set()
        while not is_last:
            is_last = self._pause(time.time() - before.began)
            at_the_end = is_last or self.is_ending
            now = scan(self._folder, current=at_the_end)
            if now.digest != before.digest:
                self.changed_at = max(change_time(before, now, time.time()), self.changed_at or 0)
            self._saw_the_end = at_the_end and now.is_whole and now.digest is not None
            before = now

    def _pause(self, scan_seconds: float) -> bool:
        """Wait until the next scan is due, and return whether it is the last."""
        for waited in itertools.count():
            shortest, per_second = _PACE_AT_THE_END if self.is_ending else _PACE
            if waited >= max(shortest, scan_seconds * per_second) or self._finished.wait(1):
                break
        return self._finished.is_set()


def change_time(before: Scan, after: Scan, now: float) -> float:
    """Return when a folder changed between two scans. The file server's clock counts only within those bounds."""
    return min(max(after.newest, before.began), now)


def scan(folder: str, *, current: bool = False) -> Scan:
    """Sum up a folder's files. With ``current``, bypass the cache that hides what another host has just written."""
    began, files = time.time(), []
    paths = list(itertools.islice(_walk(folder), MAX_FILES))
    for path, is_file in paths:
        with contextlib.suppress(OSError):
            if is_file:
                status = _current_status(path) if current else os.stat(path)
                files.append((path, status.st_mtime_ns, status.st_size))
    newest = max((modified for _, modified, _ in files), default=0) / 1e9
    return Scan(hash(frozenset(files)) if files else None, len(paths) < MAX_FILES, newest, began)


def _walk(folder: str) -> Iterator[tuple[str, bool]]:
    """Yield each path and whether it is a file. In a tree too large to walk, the latest step's tend to come first."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders.sort(reverse=True)
        yield parent, False
        yield from ((os.path.join(parent, name), True) for name in sorted(files, reverse=True))


def _current_status(path: str) -> os.stat_result:
    with contextlib.suppress(OSError):
        os.close(uncached.open_current(path, os.O_RDONLY | os.O_NONBLOCK))
    return os.stat(path)
