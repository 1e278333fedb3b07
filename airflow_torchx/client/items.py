"""Reads the items of a sweep: each one's value, state and result, and where its log and metrics are."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from airflow_torchx.backends.cluster_client import ClusterClient, LogRange
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.each import files
from airflow_torchx.runtime.record import ITEMS

_PAGE = 4 << 20


class Item(NamedTuple):
    """One item of a sweep."""

    index: int  # type: ignore[assignment]
    #: The job that ran the item, and has its log. It is an earlier one if the item succeeded there.
    app_id: str
    #: With secrets masked. It is None until the job has started.
    value: Any = None
    #: PENDING, RUNNING, SUCCEEDED, FAILED, or CANCELLED for one that was interrupted.
    state: str = "PENDING"
    exit_code: int | None = None
    message: str | None = None
    replica: str | None = None
    host: str | None = None
    #: When it started, in seconds since the epoch, and how long it ran.
    started: float | None = None
    seconds: float | None = None
    result: Any = None
    #: The result is over 4 KiB, and so is only in the job's own.
    result_omitted: bool = False
    #: It is an array's element, and so has its replica to itself.
    is_element: bool = False

    def log_range(self, offset: int, limit: int, stream: str = "combined", newest: bool = False) -> LogRange:
        """Return a part of the item's ``combined`` or ``metrics`` stream."""
        if self.is_element and self.replica:
            return LogRange(self.app_id, self.replica, offset, limit, stream, newest)
        return LogRange(self.app_id, ITEMS, offset, limit, files.stream_file(self.index, stream), newest)


class ItemTable:
    """The items of one job. Each ``read`` fetches only what was added since the last."""

    def __init__(self, client: ClusterClient, app_id: str) -> None:
        self._client, self._app_id = client, app_id
        self._items: list[Item] = []
        self._offsets = {files.ARGUMENTS: 0, files.STATES: 0}
        self._values_read = 0

    def read(self, status: JobStatus) -> list[Item]:
        """Return the items in order, or none for a job that has neither ``each`` nor an array."""
        if status.elements:
            return [self._element(entry) for entry in status.elements]
        if not status.progress:
            return []
        items = self._items = self._items or [Item(index, self._app_id) for index in range(status.progress["total"])]
        for line in self._new_lines(files.ARGUMENTS) if self._values_read < len(items) else ():
            items[self._values_read] = items[self._values_read]._replace(value=_value(line))
            self._values_read += 1
        for entry in files.entries(self._new_lines(files.STATES)):
            if (index := entry["index"]) < len(items):
                known: dict[str, Any] = {name: value for name, value in entry.items() if name in Item._fields}
                items[index] = Item(**{"app_id": self._app_id, **known}, value=items[index].value)
        # A leader that was killed leaves its items on record as they last were.
        return [
            each._replace(state="CANCELLED") if status.ended and each.state == "RUNNING" else each for each in items
        ]

    def _element(self, entry: files.Entry) -> Item:
        known: dict[str, Any] = {"app_id": self._app_id, **entry}
        return Item(**known, value=entry["index"], is_element=True)

    def _new_lines(self, name: str) -> Iterator[bytes]:
        while True:
            (chunk,) = self._client.read([LogRange(self._app_id, ITEMS, self._offsets[name], _PAGE, name)])
            *lines, unfinished = chunk.data.split(b"\n")
            self._offsets[name] += len(chunk.data) - len(unfinished)
            yield from lines
            if not lines or chunk.end >= chunk.size:
                return


def _value(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:  # A number that is a secret was masked.
        return line.decode(errors="replace")
