"""The trigger."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, suppress
from typing import Any, Literal

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_torchx.core.handle import Handle
from airflow_torchx.exceptions import ClusterUnreachable, TorchXError
from airflow_torchx.jobs.poller import follow_async
from airflow_torchx.jobs.watcher import Watch
from airflow_torchx.schedulers.backend import Backend
from airflow_torchx.tasks.decisions import trigger_killed_on_purpose
from airflow_torchx.tasks.instance import state_of
from airflow_torchx.tasks.ledger import Place, Stored
from airflow_torchx.triggers import clusters
from airflow_torchx.triggers.bookmark import Bookmark

#: Of the kwargs and the event. Both wait in the database through upgrades.
VERSION = 1
#: Airflow's scheduler fails a task that is queued again before it has heard that the deferring worker ended.
_SHORTEST_DEFERRAL = 10.0
#: The triggerer reads 4 KiB of log records per turn of its loop, so a burst goes in few records.
_FEW_LINES, _LINES_PER_RECORD = 10, 200
_LONGEST_MESSAGE = 1000
_STOP_WAIT = 5.0


class Outcome(Stored):
    """The trigger's event. The worker fetches the result, the traceback and the last lines itself."""

    version: int = VERSION
    why: Literal["ended", "deadline", "unreachable"]
    cursor: dict[str, Any]
    state: str = "UNKNOWN"
    error: Any = None
    problem: str = ""


class TorchXTrigger(BaseTrigger):
    """Follow one job and its logs until it ends. The triggers of one cluster share each poll.

    :param handle: The job.
    :param place: The connection's id, the scheduler, and the ``cfg`` that it takes to find the job.
    :param cursor: How far the worker has shown the log.
    :param interval: The longest pause between polls.
    :param deferred_at: In seconds since the epoch.
    :param deadline: When the try runs out of time, in seconds since the epoch.
    :param owns_job: Whether the job ends with its task.
    """

    def __init__(
        self,
        *,
        handle: str,
        place: dict[str, Any],
        cursor: dict[str, Any],
        interval: float,
        deferred_at: float,
        deadline: float | None,
        owns_job: bool,
        version: int = VERSION,
    ) -> None:
        super().__init__()
        self.handle, self.place, self.cursor, self.interval = handle, place, cursor, interval
        self.deferred_at, self.deadline, self.owns_job, self.version = deferred_at, deadline, owns_job, version
        self._app_id = Handle.parse(handle).app_id
        self._bookmark = Bookmark(None, deferred_at, cursor)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("handle", "place", "cursor", "interval", "deferred_at", "deadline", "owns_job", "version")
        return "airflow_torchx.triggers.TorchXTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        if self.version > VERSION:
            raise TorchXError("A newer airflow-provider-torchx deferred this task; upgrade the triggerer")
        self._bookmark = Bookmark(self.task_instance, self.deferred_at, self.cursor)
        await self._bookmark.open()
        try:
            outcome = await asyncio.wait_for(self._follow(), self.deadline and self.deadline - time.time())
        except asyncio.TimeoutError:
            outcome = Outcome(why="deadline", cursor=self._bookmark.cursor)
            if self.owns_job:  # Here and now, as the task may wait long for a worker. That worker makes sure.
                with suppress(asyncio.TimeoutError, TorchXError):
                    await asyncio.wait_for(self._stop("the task has run out of time"), _STOP_WAIT)
        except ClusterUnreachable as problem:
            outcome = Outcome(why="unreachable", cursor=self._bookmark.cursor, problem=str(problem))
        if self.task_instance:
            await asyncio.sleep(min(self.deferred_at + _SHORTEST_DEFERRAL - time.time(), _SHORTEST_DEFERRAL))
        self._bookmark.drop()
        yield TriggerEvent(outcome.model_dump(mode="json"))

    async def on_kill(self) -> None:
        self._bookmark.drop()
        if not self.owns_job:
            return
        state = await asyncio.to_thread(state_of, self.task_instance)
        if not trigger_killed_on_purpose(state):
            self.log.info("Leaving %s to the triggerer or the try that has the task now", self.handle)
            return
        await self._stop(f"the task is {state}" if state in ("failed", "success", "skipped") else "it was cleared")
        watch = Watch(self._app_id, logs=False, interval=1)
        async with aclosing(follow_async((await self._backend()).cluster, watch)) as updates:
            async for _ in updates:
                pass
        self.log.info("Saw %s end", self.handle)

    async def cleanup(self) -> None:
        await self._bookmark.close()

    async def _follow(self) -> Outcome:
        watch = Watch(self._app_id, self._bookmark.cursor, interval=self.interval)
        async with aclosing(follow_async((await self._backend()).cluster, watch)) as updates:
            while True:
                status, lines = await anext(updates)
                if status and status.ended:
                    break
                await asyncio.to_thread(self._tell, lines)
                self._bookmark.move(watch.cursor)
        # The last lines are left to the worker: Airflow closes a trigger's log without waiting for what is on its way.
        error = status.error and {
            **status.error,
            "message": status.error["message"][:_LONGEST_MESSAGE],
            "traceback": None,
        }
        return Outcome(why="ended", cursor=self._bookmark.cursor, state=status.state.name, error=error)

    async def _stop(self, why: str) -> None:
        self.log.info("Cancelling %s: %s", self.handle, why)
        await clusters.stop(await self._backend(), self._app_id)

    async def _backend(self) -> Backend:
        return await clusters.backend_at(Place.model_validate(self.place))

    def _tell(self, lines: Sequence[str]) -> None:
        step = 1 if len(lines) <= _FEW_LINES else _LINES_PER_RECORD
        for start in range(0, len(lines), step):
            self.log.info("%s", "\n".join(lines[start : start + step]))
