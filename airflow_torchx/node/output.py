"""A replica's output on its way from the pipes to the log files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from airflow_torchx.node.record import JobFolder
from airflow_torchx.node.text import Redactor, readable

_TAIL = 128 * 1024
_LONGEST_WAITING_LINE = 64 * 1024


class LogFiles:
    """Appends to a replica's files, so that restarts and requeues keep all that came before."""

    def __init__(self, folder: JobFolder, replica: str) -> None:
        self._folder, self._replica = folder, replica
        os.makedirs(folder.replica(replica), exist_ok=True)

    def write(self, stream: str, data: bytes) -> None:
        for name in (stream,) if stream in ("metrics", "combined") else (stream, "combined"):
            # Closing the file is what shows the new bytes to other hosts on NFS.
            with open(self._folder.stream(self._replica, name), "ab", opener=_private) as file:
                file.write(data)
        # For a batch script, a link of this name leads to the file that its own directives name.
        copy = f"{self._folder.replica(self._replica)}/{stream}.copy"
        with contextlib.suppress(FileNotFoundError), open(copy, "ab", opener=_existing) as file:
            file.write(data)


class Stream:
    """One pipe. It passes on whole lines where it can, so that stdout and stderr do not cut into each other's."""

    def __init__(self, name: str, secrets: list[str], write: Callable[[str, bytes], None]) -> None:
        self._name, self._write = name, write
        self._redactor = Redactor(secrets)
        self._unfinished = b""
        self._tail = b""

    @property
    def tail(self) -> str:
        return readable(self._tail)

    def feed(self, data: bytes) -> None:
        """Take what the pipe gave. Empty ``data`` ends the stream."""
        pending = self._unfinished + self._redactor.feed(data)
        cut = pending.rfind(b"\n") + 1
        if not data or len(pending) - cut > _LONGEST_WAITING_LINE:
            cut = len(pending)
        self._unfinished = pending[cut:]
        self._pass_on(pending[:cut])

    def flush(self) -> None:
        """Pass on an unfinished line too, such as a progress bar."""
        pending, self._unfinished = self._unfinished, b""
        self._pass_on(pending)

    def _pass_on(self, data: bytes) -> None:
        if data:
            self._tail = (self._tail + data if len(data) < _TAIL else data)[-_TAIL:]
            self._write(self._name, data)


def _existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
