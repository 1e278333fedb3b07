"""The files in a job's ``items`` folder, and the lines that tell how an item is doing."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypedDict

from airflow_torchx.runtime import uncached

#: Each item as a line of JSON, with secrets masked.
ARGUMENTS = "arguments.jsonl"
#: An ``Entry`` for each change of an item's state. The last one of an index counts.
STATES = "states.jsonl"
#: The list of all results, if that is too large for XCom.
RESULTS = "results.json"
#: The bytes of the largest result that is shown with its item's state.
SHOWN_RESULT = 4096

_SUFFIXES = {"combined": "log", "metrics": "metrics.jsonl"}


class Entry(TypedDict, total=False):
    """An item's state at one moment. What does not apply is left out."""

    index: int
    state: str
    #: Tells whether a later job has the same item at this index.
    digest: str
    #: The job that ran the item, and so has its log.
    app_id: str
    replica: str
    host: str
    started: float
    seconds: float
    exit_code: int
    message: str
    result: Any
    result_omitted: bool


def stream_file(index: int, stream: str) -> str:
    """Return the name of an item's ``combined`` or ``metrics`` stream."""
    return f"{index}.{_SUFFIXES[stream]}"


def as_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def entries(lines: Iterable[bytes]) -> Iterator[Entry]:
    """Parse lines, and skip any that a kill or a full disk has cut short."""
    for line in lines:
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        yield entry


def append(path: str, data: bytes) -> None:
    """Append to a private file. It is closed at once, which is when NFS sends the bytes to its server."""
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)


class LastEntries:
    """The last entry of each index in an open journal. They stay on the disk, as each may hold a large result."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[int, int] = {}
        offset = 0
        for line in file:
            for entry in entries([line]):
                self._offsets[entry["index"]] = offset
            offset += len(line)

    def __getitem__(self, index: int) -> Entry:
        self._file.seek(self._offsets[index])
        return next(entries(self._file))

    def __iter__(self) -> Iterator[int]:
        return iter(self._offsets)


class Journal:
    """A file of entries that only grows. What the disk does not take is kept for the next ``flush``.

    It starts on a new line, as a writer that was killed may have left half of one.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._lines: list[str] = []
        self._may_be_torn, self._is_synced = True, True

    def add(self, entry: Entry) -> None:
        self._lines.append(f"{as_json(entry)}\n")

    def flush(self) -> None:
        if self._lines:
            start = "\n" if self._may_be_torn and uncached.exists(self.path) else ""
            self._may_be_torn = True
            append(self.path, (start + "".join(self._lines)).encode())
            self._lines, self._may_be_torn, self._is_synced = [], False, False

    def sync(self) -> None:
        """Make what was flushed outlast this host. Lustre and GPFS keep it in the host's memory after a close."""
        if not self._is_synced:
            with open(self.path, "ab") as file:
                os.fsync(file.fileno())
            self._is_synced = True
