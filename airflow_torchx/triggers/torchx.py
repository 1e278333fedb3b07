"""The trigger that follows a deferred task's job."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import aclosing, suppress
from functools import cache
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent
from tenacity import retry, stop_after_delay, wait_fixed

from airflow_torchx._compat import xcom
from airflow_torchx._compat.task import state_of
from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.cancel import cancel_async
from airflow_torchx.client.poller import follow_async
from airflow_torchx.client.room import wait_for_turn_async
from airflow_torchx.client.watcher import Watch
from airflow_torchx.exceptions import ClusterUnreachable, TorchXError
from airflow_torchx.models.handle import Handle
from airflow_torchx.models.status import JobStatus
from airflow_torchx.task.decisions import WAITING_FOR_WORKER, trigger_killed_on_purpose, why_killed
from airflow_torchx.task.job_manager import ORPHAN_HINT
from airflow_torchx.task.state import LAST_JOB_KEY, TRIGGER_VERSION, ClusterRef, Outcome
from airflow_torchx.triggers import task_log
from airflow_torchx.triggers.connections import client_for_trigger
from airflow_torchx.triggers.stored_cursor import StoredCursor

#: Airflow's scheduler fails a task that is queued again before it has heard that the deferring worker ended.
_SHORTEST_DEFERRAL = 10.0
_KILL_WAIT, _CANCEL_INTERVAL = 30.0, 2.0
_LONGEST_MESSAGE = 1000

_background: set[asyncio.Task[None]] = set()


def _in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start work that outlives its trigger."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


@cache
def _prepare_triggerer() -> None:
    task_log.enlarge_buffer()
    # A full collection would go through all that Airflow has imported, and block the event loop for 0.2 s or more.
    gc.freeze()


class TorchXTrigger(BaseTrigger):
    """Follow one job and its logs until it ends. The triggers of one cluster share each poll.

    :param handle: The job.
    :param place: The connection's id, the scheduler, and the ``cfg`` that it takes to find the job.
    :param cursor: How far the worker has shown the log.
    :param interval: The longest pause between polls.
    :param deferred_at: In seconds since the epoch. It tells this deferral's stored cursor from an earlier one's.
    :param deadline: When the try runs out of time, in seconds since the epoch.
    :param owns_job: Whether the job ends with its task.
    :param host: The host of a ``local`` job.
    :param connection: For a team's task, its connection, encrypted.
    :param start_by: When a worker is to withdraw the job if it has not started, in seconds since the epoch.
    :param refused: The limit for which the scheduler has not taken the job. The trigger then waits for room.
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
        version: int = TRIGGER_VERSION,
        host: str | None = None,
        connection: str | None = None,
        start_by: float | None = None,
        refused: str | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handle, self.place, self.cursor, self.interval = handle, place, cursor, interval
        self.deferred_at, self.deadline, self.owns_job, self.version = deferred_at, deadline, owns_job, version
        self.host, self.connection, self.start_by, self.refused = host, connection, start_by, refused
        self._has_started = False
        self._app_id = Handle.parse(handle).app_id
        self._stored_cursor = StoredCursor(None, deferred_at, cursor)
        self._killing: asyncio.Task[None] | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("handle", "place", "cursor", "interval", "deferred_at", "deadline", "owns_job", "version")
        # These are left out where they can be, as a triggerer that has yet to be upgraded refuses them.
        optional = [name for name in ("host", "connection", "start_by", "refused") if getattr(self, name) is not None]
        return "airflow_torchx.triggers.TorchXTrigger", {name: getattr(self, name) for name in (*names, *optional)}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        if self.task_instance:
            _prepare_triggerer()
        not_before = time.monotonic() + (_SHORTEST_DEFERRAL if self.task_instance else 0)
        self._stored_cursor = StoredCursor(self.task_instance, self.deferred_at, self.cursor)
        try:
            outcome = await self._outcome()
        except Exception:
            await self._stored_cursor.hand_back()
            await asyncio.sleep(not_before - time.monotonic())
            raise
        if outcome.leaves_job_running:
            await self._stored_cursor.hand_back()
        await asyncio.sleep(not_before - time.monotonic())
        self._stored_cursor.drop()
        yield TriggerEvent(outcome.model_dump(mode="json"))

    async def on_kill(self) -> None:
        self._stored_cursor.drop()
        # Airflow cancels a trigger anew each second, which would stop this before the job has ended.
        self._killing = _in_background(self._cancel_if_killed_on_purpose())
        await asyncio.shield(self._killing)

    async def cleanup(self) -> None:
        await self._stored_cursor.close()
        # Wait for the cancel, as the task log closes with the trigger.
        limit = time.monotonic() + _KILL_WAIT
        while self._killing and not self._killing.done() and time.monotonic() < limit:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([self._killing], timeout=1)

    async def _cancel_if_killed_on_purpose(self) -> None:
        try:
            state = await self._airflow_state()
            handed_back = state in WAITING_FOR_WORKER and await self._stored_cursor.was_handed_back()
            if not trigger_killed_on_purpose(state, handed_back=handed_back):
                await self._log_lines(f"Leaving {self.handle} to the triggerer or the try that has the task now")
                # The task may come back to this triggerer.
                await asyncio.to_thread(task_log.set_aside_trigger_logs, self.task_instance)
            elif self.owns_job:
                await self._cancel(why_killed(state), logs=True)
                if state not in (None, *WAITING_FOR_WORKER):  # After a clear, the next try records the job.
                    await self._store_last_job()
        except Exception as problem:
            self.log.warning(
                "Could not ask Airflow why the trigger was stopped, so %s runs on: %s", self.handle, problem
            )

    async def _store_last_job(self) -> None:
        with suppress(Exception):  # At worst, the report lacks this job's hours.
            statuses = await asyncio.to_thread((await self._client()).statuses, [self._app_id])
            await xcom.apush(self.task_instance, LAST_JOB_KEY, statuses[self._app_id].attempt())

    @retry(stop=stop_after_delay(_KILL_WAIT), wait=wait_fixed(1), reraise=True)
    async def _airflow_state(self) -> str | None:
        return await asyncio.to_thread(state_of, self.task_instance)

    async def _cancel(self, why: str, *, logs: bool = False) -> None:
        """Cancel the job. With ``logs``, also log its last lines, which no worker will do."""

        async def log_lines(lines: list[str]) -> None:
            if logs:
                await self._log_lines(*lines)

        self.log.info("Cancelling %s: %s", self.handle, why)
        try:
            watch = Watch(self._app_id, self._stored_cursor.cursor, interval=_CANCEL_INTERVAL, logs=logs)
            await cancel_async(self._client, watch, log_lines)
        except TorchXError as problem:
            self.log.warning("Did not see %s end: %s. %s", self.handle, problem, ORPHAN_HINT)
        else:
            await self._log_lines(f"Saw {self.handle} end")

    async def _outcome(self) -> Outcome:
        """Wait until a worker has something to do, the try's deadline passes, or an outage reaches its limit."""
        if self.version > TRIGGER_VERSION:
            raise TorchXError("A newer airflow-provider-torchx deferred this task; upgrade the triggerer")
        try:
            return await asyncio.wait_for(self._wait_unless_late(), self.deadline and self.deadline - time.time())
        except asyncio.TimeoutError:
            if not self.deadline or time.time() < self.deadline:  # It is a socket's timeout, say, and not the task's.
                raise
            if self.owns_job:  # The task may wait long for a worker, which then makes sure.
                await asyncio.wait([_in_background(self._cancel("the task has run out of time"))], timeout=1)
            return Outcome(why="deadline", cursor=self._stored_cursor.cursor)
        except ClusterUnreachable as problem:
            return Outcome(why="unreachable", cursor=self._stored_cursor.cursor, problem=str(problem))

    async def _wait_unless_late(self) -> Outcome:
        waiting = asyncio.create_task(self._wait_for_room() if self.refused else self._wait_for_end())
        try:
            if self.start_by:
                await asyncio.wait([waiting], timeout=max(0, self.start_by - time.time()))
                if not (waiting.done() or self._has_started):
                    return Outcome(why="not_started", cursor=self._stored_cursor.cursor)
            return await waiting
        finally:
            waiting.cancel()

    async def _wait_for_room(self) -> Outcome:
        await wait_for_turn_async(await self._client(), self.interval)
        return Outcome(why="room", cursor=self.cursor)

    async def _wait_for_end(self) -> Outcome:
        status = await self._follow()
        cause = status.error
        error = cause and {**cause, "message": cause["message"][:_LONGEST_MESSAGE], "traceback": None}
        return Outcome(why="ended", cursor=self._stored_cursor.cursor, state=status.state.name, error=error)

    async def _follow(self) -> JobStatus:
        """Log the job's progress, and return its final status. The last lines are left to the worker."""
        await self._stored_cursor.open()
        watch = Watch(self._app_id, self._stored_cursor.cursor, interval=self.interval)
        async with aclosing(follow_async((await self._client()).cluster, watch)) as updates:
            while True:
                status, lines = await anext(updates)
                if status and status.ended:
                    return status
                self._has_started |= bool(status and status.started)
                await self._log_lines(*lines)
                self._stored_cursor.move(watch.cursor)

    async def _client(self) -> ClusterClient:
        client = await asyncio.to_thread(client_for_trigger, ClusterRef(**self.place), self.connection)
        if self.host:
            await asyncio.to_thread(client.check_host, self._app_id, self.host)
        return client

    async def _log_lines(self, *lines: str) -> None:
        await task_log.write(self.log.info, lines)
