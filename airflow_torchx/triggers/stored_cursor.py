"""A trigger's log cursor, kept where the next triggerer finds it.

XCom is the only store of a task instance that a trigger can reach. The triggerer serves such requests one at a time,
between its queries of the database, so the writes of a process are spaced out.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any, ClassVar

from airflow_torchx._compat import xcom

KEY = "_torchx_cursor"
#: Names the deferral that was given up while its job may be running. It stays until the next try starts.
_HANDED_BACK = "_torchx_handed_back"
#: The least seconds between two writes: of one cursor, and of all in this process.
_OWN_GAP, _SHARED_GAP = 3.0, 0.25
_LAST_WRITE = 2.0


class StoredCursor:
    _next_write: ClassVar[float] = 0.0

    def __init__(self, ti: Any, deferral: float, cursor: dict[str, Any]) -> None:
        """``deferral`` tells this deferral's cursor from an earlier one's. Without ``ti``, nothing is stored."""
        self._ti, self._deferral, self._dropped = ti, deferral, ti is None
        self.cursor = self._stored = cursor
        self._writer: asyncio.Task[None] | None = None

    async def open(self) -> None:
        stored = await self._pull(KEY)
        if isinstance(stored, dict) and stored.get("deferral") == self._deferral:
            self.cursor = self._stored = stored["cursor"]

    def move(self, cursor: dict[str, Any]) -> None:
        """Record that everything up to here is in the task log. The cursor is stored a little later."""
        self.cursor = cursor
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write_later())

    def drop(self) -> None:
        """Stop storing: the cursor has gone to a worker, or is another triggerer's now."""
        self._dropped = True

    async def hand_back(self) -> None:
        """Record that the task went back to a worker, so that a stalled earlier triggerer does not cancel the job."""
        await self._push(_HANDED_BACK, self._deferral)

    async def was_handed_back(self) -> bool:
        return bool(await self._pull(_HANDED_BACK) == self._deferral)

    async def close(self) -> None:
        if self._writer:
            self._writer.cancel()
        # A triggerer that is shutting down still serves the request, though its answer never arrives.
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._write(), _LAST_WRITE)

    async def _write_later(self) -> None:
        while not self._dropped and self.cursor != self._stored:
            await asyncio.sleep(_OWN_GAP)
            due = max(time.monotonic(), StoredCursor._next_write)
            StoredCursor._next_write = due + _SHARED_GAP
            await asyncio.sleep(due - time.monotonic())
            await self._write()

    async def _write(self) -> None:
        if not self._dropped and self.cursor != self._stored:
            cursor = self.cursor
            await self._push(KEY, {"deferral": self._deferral, "cursor": cursor})
            self._stored = cursor

    async def _pull(self, key: str) -> Any:
        with suppress(Exception):  # At worst, some lines are shown twice.
            return await xcom.apull(self._ti, key) if self._ti else None
        return None

    async def _push(self, key: str, value: object) -> None:
        if self._ti:
            with suppress(Exception):
                await xcom.apush(self._ti, key, value)


def store_cursor(ti: Any, deferral: float, cursor: dict[str, Any]) -> None:
    """Store the cursor as a worker defers, as a triggerer logs an error for each XCom that it asks for in vain."""
    xcom.push(ti, KEY, {"deferral": deferral, "cursor": cursor})


def take_cursor(ti: Any, *, read: bool) -> dict[str, Any] | None:
    """Delete the stored cursor as a worker resumes. With ``read``, return it."""
    stored = xcom.pull(ti, KEY) if read else None
    xcom.delete(ti, KEY)
    return stored.get("cursor") if isinstance(stored, dict) else None
