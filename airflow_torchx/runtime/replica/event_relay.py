"""Sends a replica's TensorBoard events to the leader, on a cluster whose disks Airflow cannot read."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from airflow_torchx.runtime import atomic_files, event_files
from airflow_torchx.runtime.plan import Plan
from airflow_torchx.runtime.record import JobFolder

_MAX_SEARCH_INTERVAL = 120


class EventRelay:
    def __init__(self, folder: JobFolder, plan: Plan) -> None:
        self._claims, self._token = f"{folder.path}/event-files", os.urandom(8).hex()
        self._folders = event_files.folders_of(plan)
        self._positions: event_files.Positions = {}
        self._began = time.time()
        self._next_search = self._began + 5

    def new_events(self, *, last: bool) -> Iterator[bytes]:
        """Yield what is new. Files are searched for less and less often, as trainers make them early."""
        now = time.time()
        if last or now >= self._next_search:
            self._next_search = now + min(now - self._began, _MAX_SEARCH_INTERVAL)
            for path, start in event_files.find(self._folders, self._began).items():
                if path not in self._positions and self._claim(path):
                    self._positions[path] = start
        while self._positions:
            events = event_files.read(self._positions)
            self._positions = events["positions"]
            if events["data"]:
                yield events["data"]
            if not (last and events["behind"]):
                return

    def _claim(self, path: str) -> bool:
        """Return whether this relay is to send a file. Those of two roles find the same files on a common disk."""
        import hashlib  # It loads OpenSSL, which would add a quarter to the memory of every supervisor.

        claim = f"{self._claims}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
        with contextlib.suppress(OSError):
            os.makedirs(self._claims, exist_ok=True)
            atomic_files.write(claim, self._token.encode(), replace=False)
            return atomic_files.read(claim) == self._token
        return True
