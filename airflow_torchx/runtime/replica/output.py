"""Copying a replica's output from its pipes to its log files."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

from airflow_torchx.runtime.record import LOGS, STREAMS, JobFolder
from airflow_torchx.runtime.text import Redactor, readable

_TAIL = 128 * 1024
_LONGEST_WAITING_LINE = 64 * 1024
#: Seconds of quiet after which output is written at once, and does not wait for the next flush.
_QUIET_SECONDS = 1.0
#: The size of a file's buffer. Further bytes are written at once, or lost if the disk does not take them.
_BUFFER = 1 << 20


class LogFiles:
    """Appends to a replica's files, so that restarts and requeues keep all that came before.

    Call ``flush`` once a second. Only the constructor raises: a full disk must not end the training.
    """

    def __init__(self, folder: JobFolder, replica: str) -> None:
        self._replica = replica
        os.makedirs(folder.replica(replica), exist_ok=True)
        self._files = {name: BufferedLog(folder.stream(replica, name), is_text=name in LOGS) for name in STREAMS}
        # For a batch script, a link of this name leads to the file that its own directives name.
        self._copies = {
            name: BufferedLog(f"{folder.replica(replica)}/{name}.copy", only_if_present=True)
            for name in ("stdout", "stderr")
        }
        self._last_output = -_QUIET_SECONDS

    def write(self, stream: str, data: bytes) -> None:
        self._files[stream].add(data)
        if stream in self._copies:
            self._files["combined"].add(data)
            self._copies[stream].add(data)
        before, self._last_output = self._last_output, time.monotonic()
        if self._last_output - before >= _QUIET_SECONDS:
            self.flush()

    def flush(self) -> None:
        for file in (*self._files.values(), *self._copies.values()):
            file.flush()

    def close(self) -> str | None:
        """Write what is left. If any output was lost, return a line for the task log that says how much and why."""
        for file in (*self._files.values(), *self._copies.values()):
            file.close()
        worst = max((file for name, file in self._files.items() if name != "usage"), key=lambda file: file.lost)
        return f"{worst.lost:,} bytes of {self._replica}'s output were lost: {worst.problem}" if worst.lost else None


class BufferedLog:
    """A buffered log file that counts what it fails to write."""

    def __init__(self, path: str, *, is_text: bool = True, only_if_present: bool = False) -> None:
        self._path, self._is_text, self._only_if_present = path, is_text, only_if_present
        self._descriptor: int | None = None
        self._buffer = bytearray()
        self._failing = False
        #: Bytes that were lost in all, and those of them that the file does not mention yet.
        self.lost = self._gap = 0
        self.problem = ""

    def add(self, data: bytes) -> None:
        if self._failing and (self._gap or len(self._buffer) >= _BUFFER):
            self._count_lost(len(data))
            return
        self._buffer += data
        if len(self._buffer) >= _BUFFER and not self._failing:
            self.flush()

    def flush(self) -> None:
        try:
            self._write()
            if self._gap and self._is_text:
                self._buffer += f"\n... {self._gap:,} bytes of output were lost here: {self.problem}\n".encode()
            self._gap = 0
            self._write()
        except OSError as error:
            self._failing, self.problem = True, f"{self._path} could not be written ({error.strerror})"
            self._close_descriptor()  # A stale handle never works again.
        else:
            self._failing = False

    def close(self) -> None:
        self.flush()
        self._count_lost(len(self._buffer))
        self._buffer.clear()
        self._close_descriptor()

    def _write(self) -> None:
        if not self._buffer:
            return
        if self._descriptor is None:
            if self._only_if_present and not os.path.exists(self._path):
                self._buffer.clear()
                return
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        size = len(self._buffer)
        while self._buffer:
            del self._buffer[: os.write(self._descriptor, self._buffer)]
        try:
            # NFS sends the bytes to its server, and reports a full quota, when any descriptor of the file is closed.
            os.close(os.dup(self._descriptor))
        except OSError:
            self._count_lost(size)
            raise

    def _count_lost(self, size: int) -> None:
        self.lost += size
        self._gap += size

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)


class Stream:
    """Redacts one pipe's output, and writes whole lines where it can, so that stdout and stderr do not mix in one."""

    def __init__(self, name: str, secrets: list[str], write: Callable[[str, bytes], None]) -> None:
        self._name, self._write = name, write
        self._redactor = Redactor(secrets)
        self._unfinished = b""
        self._tail = b""

    @property
    def tail(self) -> str:
        return readable(self._tail)

    def feed(self, data: bytes) -> None:
        """Process bytes read from the pipe. Empty ``data`` ends the stream."""
        pending = self._unfinished + self._redactor.feed(data)
        cut = pending.rfind(b"\n") + 1
        if not data or len(pending) - cut > _LONGEST_WAITING_LINE:
            cut = len(pending)
        self._unfinished = pending[cut:]
        self._emit(pending[:cut])

    def flush(self) -> None:
        """Write an unfinished line too, such as a progress bar."""
        pending, self._unfinished = self._unfinished, b""
        self._emit(pending)

    def _emit(self, data: bytes) -> None:
        if data:
            self._tail = (self._tail + data if len(data) < _TAIL else data)[-_TAIL:]
            self._write(self._name, data)
