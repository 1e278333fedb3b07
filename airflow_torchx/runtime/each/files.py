"""The files in a job's ``items`` folder, and the lines that tell how an item is doing."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

#: Each item as a line of JSON, with secrets masked.
ARGUMENTS = "arguments.jsonl"
#: An ``Entry`` for each change of an item's state. The last one of an index counts.
STATES = "states.jsonl"
#: The list of all results, if that is too large for XCom.
RESULTS = "results.json"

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


class Journal:
    """A file of entries that only grows. What the disk does not take is kept for the next ``flush``."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lines: list[str] = []
        self._may_be_torn = os.path.exists(path)

    def add(self, entry: Entry) -> None:
        self._lines.append(f"{as_json(entry)}\n")

    def flush(self) -> None:
        if self._lines:
            start, self._may_be_torn = "\n" * self._may_be_torn, True
            append(self.path, (start + "".join(self._lines)).encode())
            self._lines, self._may_be_torn = [], False
