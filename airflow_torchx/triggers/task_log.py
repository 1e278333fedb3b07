"""Lines from a trigger to its task's log, no faster than Airflow takes them.

All triggers of a process log through one blocking socket, of which Airflow reads 4 KiB between two queries of its
database. Once that is full, any line logged on the event loop blocks the loop. And a line that is still in it when its
trigger ends never reaches the task's log.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import socket
import stat
import sys
import termios
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache

from airflow_torchx._compat.logs import log_descriptor

#: In bytes: how much of ours may wait in the socket, and the room to ask for. Airflow logs a line for each trigger
#: that it starts, and it may start a thousand at once.
_BACKLOG, _ROOM = 32 << 10, 4 << 20
_STDERR = 2
#: Up to this many lines get a record each. More go in records of about so many characters.
_FEW_LINES, _RECORD = 10, 16_000


def make_room() -> None:
    with suppress(OSError):
        if channel := _channel():
            channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ROOM)


async def tell(log: Callable[[str, str], object], lines: Sequence[str]) -> None:
    """Log the lines, taking turns with other triggers, and return once Airflow has them."""
    turn = _turn(asyncio.get_running_loop())
    for record in lines if len(lines) <= _FEW_LINES and not turn.locked() else _records(lines):
        async with turn:
            await _until_read(but=_BACKLOG)
            await asyncio.to_thread(log, "%s", record)
    async with turn:
        await _until_read(but=0)


def _records(lines: Sequence[str]) -> Iterator[str]:
    start = size = 0
    for end, line in enumerate(lines, 1):
        size += len(line) + 1
        if size >= _RECORD or end == len(lines):
            yield "\n".join(lines[start:end])
            start, size = end, 0


async def _until_read(*, but: int) -> None:
    while _unread() > but:
        await asyncio.sleep(0.02)


def _unread() -> int:
    with suppress(OSError):  # Only Linux tells.
        if channel := _channel():
            return int.from_bytes(fcntl.ioctl(channel, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


@lru_cache(maxsize=1)
def _turn(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


@cache
def _channel() -> socket.socket | None:
    """Return the triggerer's socket. ``airflow dags test`` has none."""
    with suppress(AttributeError, OSError, ValueError):
        descriptor = log_descriptor()
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and descriptor > _STDERR:
            return socket.socket(fileno=os.dup(descriptor))
    return None
