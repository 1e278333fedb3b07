"""Writing to a task's log from a trigger, no faster than Airflow reads.

All triggers of a process log through one blocking socket, of which Airflow reads 4 KiB between two queries of its
database. Once that is full, any line logged on the event loop blocks the loop. And a line that is still in it when its
trigger ends never reaches the task's log.
"""

import asyncio
import fcntl
import glob
import os
import socket
import stat
import sys
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from airflow.sdk import conf

from airflow_torchx._compat.task import log_descriptor, log_path

#: In bytes: how much of ours may wait in the socket, and the buffer to ask for. Airflow logs a line for each trigger
#: that it starts, and it may start a thousand at once.
_BACKLOG, _BUFFER = 32 << 10, 4 << 20
_STDERR = 2
#: Up to this many lines get a record each. More go in records of about so many characters.
_FEW_LINES, _RECORD = 10, 16_000


def enlarge_buffer() -> None:
    with suppress(OSError):
        if channel := _channel():
            channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)


async def write(log: Callable[[str, str], object], lines: Sequence[str]) -> None:
    """Log the lines, taking turns with other triggers, and return once Airflow has them."""
    lock = _lock(asyncio.get_running_loop())
    for record in lines if len(lines) <= _FEW_LINES and not lock.locked() else _records(lines):
        async with lock:
            await _until_read(backlog=_BACKLOG)
            await asyncio.to_thread(log, "%s", record)
    async with lock:
        await _until_read(backlog=0)


def set_aside_trigger_logs(ti: Any) -> None:
    """Rename the try's trigger logs, as a triggerer empties its file when the same try is deferred to it again.

    Airflow shows all files that begin with the name. A trigger is not told which is its own, so this renames all that
    this host sees. One that another triggerer has open goes on growing under its new name.
    """
    if conf.getboolean("logging", "remote_logging", fallback=False):  # Uploads append, and go by the file's name.
        return
    with suppress(Exception):  # A site's own file names may need more than a worker knows. The job keeps its own logs.
        log = log_path(ti)
        for path in log.parent.glob(f"{glob.escape(log.name)}.trigger.*.log"):
            path.rename(f"{path}.{time.time_ns()}")


def _records(lines: Sequence[str]) -> Iterator[str]:
    start = size = 0
    for end, line in enumerate(lines, 1):
        size += len(line) + 1
        if size >= _RECORD or end == len(lines):
            yield "\n".join(lines[start:end])
            start, size = end, 0


async def _until_read(*, backlog: int) -> None:
    while _unread() > backlog:
        await asyncio.sleep(0.02)


def _unread() -> int:
    with suppress(OSError):  # Only Linux reports this.
        if channel := _channel():
            return int.from_bytes(fcntl.ioctl(channel, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


@lru_cache(maxsize=1)
def _lock(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


@cache
def _channel() -> socket.socket | None:
    """Return the triggerer's socket. ``airflow dags test`` has none."""
    with suppress(AttributeError, OSError, ValueError):
        descriptor = log_descriptor()
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and descriptor > _STDERR:
            return socket.socket(fileno=os.dup(descriptor))
    return None
