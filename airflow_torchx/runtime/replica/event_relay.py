"""Sends a replica's TensorBoard events to the leader, on a cluster whose disks Airflow cannot read."""

from __future__ import annotations

import time
from collections.abc import Iterator

from airflow_torchx.runtime import event_files
from airflow_torchx.runtime.record import Plan

_MAX_SEARCH_INTERVAL = 120


class EventRelay:
    def __init__(self, plan: Plan) -> None:
        self._folders = event_files.folders_of(plan)
        self._positions: event_files.Positions = {}
        self._began = time.time()
        self._next_search = self._began + 5

    def new_events(self, *, last: bool) -> Iterator[bytes]:
        """Yield what is new. Files are searched for less and less often, as trainers make them early."""
        now = time.time()
        if last or now >= self._next_search:
            self._next_search = now + min(now - self._began, _MAX_SEARCH_INTERVAL)
            self._positions = {**event_files.find(self._folders, self._began), **self._positions}
        while self._positions:
            events = event_files.read(self._positions)
            self._positions = events["positions"]
            if events["data"]:
                yield events["data"]
            if not (last and events["behind"]):
                return
