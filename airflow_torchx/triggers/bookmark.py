"""A trigger's log cursor, kept where the next triggerer finds it.

XCom is the only store of a task instance that a trigger can reach. The triggerer serves such requests one at a time,
between its queries of the database, so all bookmarks of a process take turns.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any, ClassVar

from airflow.sdk.execution_time import task_runner

# The messages themselves pass any custom XCom backend by, where each write would leave an object behind.
from airflow.sdk.execution_time.comms import DeleteXCom, GetXCom, SetXCom

KEY = "_torchx_cursor"
#: Names the deferral that was given up while its job may be running. It stays until the next try starts.
_HANDED_BACK = "_torchx_handed_back"
#: The least seconds between two writes: of one bookmark, and of all in this process.
_OWN_GAP, _SHARED_GAP = 3.0, 0.25
_LAST_WRITE = 2.0


class Bookmark:
    _next_turn: ClassVar[float] = 0.0

    def __init__(self, ti: Any, deferral: float, cursor: dict[str, Any]) -> None:
        """``deferral`` tells this deferral's bookmark from an earlier one's. Without ``ti``, nothing is stored."""
        self._ti, self._deferral, self._dropped = ti, deferral, ti is None
        self.cursor = self._stored = cursor
        self._writer: asyncio.Task[None] | None = None

    async def open(self) -> None:
        stored = getattr(await self._ask(GetXCom), "value", None)
        if isinstance(stored, dict) and stored.get("deferral") == self._deferral:
            self.cursor = self._stored = stored["cursor"]

    def move(self, cursor: dict[str, Any]) -> None:
        """Note that all up to here is in the task log. It is stored when its turn comes."""
        self.cursor = cursor
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write_in_turn())

    def drop(self) -> None:
        """Store no more: the cursor has gone to a worker, or is another triggerer's now."""
        self._dropped = True

    async def hand_back(self) -> None:
        """Leave word for a triggerer that had this task before, and may yet wake from a stall."""
        await self._ask(SetXCom, _HANDED_BACK, value=self._deferral)

    async def was_handed_back(self) -> bool:
        return getattr(await self._ask(GetXCom, _HANDED_BACK), "value", None) == self._deferral

    async def close(self) -> None:
        if self._writer:
            self._writer.cancel()
        # A triggerer that is shutting down still serves the request, though its answer never arrives.
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._write(), _LAST_WRITE)

    async def _write_in_turn(self) -> None:
        while not self._dropped and self.cursor != self._stored:
            await asyncio.sleep(_OWN_GAP)
            turn = max(time.monotonic(), Bookmark._next_turn)
            Bookmark._next_turn = turn + _SHARED_GAP
            await asyncio.sleep(turn - time.monotonic())
            await self._write()

    async def _write(self) -> None:
        if not self._dropped and self.cursor != self._stored:
            cursor = self.cursor
            await self._ask(SetXCom, value={"deferral": self._deferral, "cursor": cursor})
            self._stored = cursor

    async def _ask(self, message: type[GetXCom | SetXCom], key: str = KEY, **more: Any) -> object:
        if self._ti:
            with suppress(Exception):  # At worst, some lines are shown twice.
                return await task_runner.SUPERVISOR_COMMS.asend(message(**_address(self._ti, key), **more))
        return None


def leave_bookmark(ti: Any, deferral: float, cursor: dict[str, Any]) -> None:
    """On a worker, as it defers. A triggerer logs an error for each XCom that it asks for in vain."""
    task_runner.SUPERVISOR_COMMS.send(SetXCom(**_address(ti), value={"deferral": deferral, "cursor": cursor}))


def take_bookmark(ti: Any, *, read: bool) -> dict[str, Any] | None:
    """On a worker, as it resumes: remove the bookmark from the task's XComs. With ``read``, return its cursor."""
    stored = getattr(task_runner.SUPERVISOR_COMMS.send(GetXCom(**_address(ti))), "value", None) if read else None
    task_runner.SUPERVISOR_COMMS.send(DeleteXCom(**_address(ti)))
    return stored.get("cursor") if isinstance(stored, dict) else None


def _address(ti: Any, key: str = KEY) -> dict[str, Any]:
    return {"key": key, "dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task_id, "map_index": ti.map_index}
