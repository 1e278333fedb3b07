"""The deferred part of the life cycle: when a trigger gives its task back to a worker, and with what event."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.status import JobStatus
from airflow_torchx.task.state import Stored

#: The version of the trigger's arguments and of its event. Both wait in Airflow's database through upgrades.
VERSION = 1
_LONGEST_MESSAGE = 1000


class Outcome(Stored):
    """The trigger's event. It stays small: the worker fetches the result, the traceback and the last lines itself."""

    version: int = VERSION
    why: Literal["ended", "deadline", "unreachable"]
    cursor: dict[str, Any]
    state: str = "UNKNOWN"
    error: Any = None
    problem: str = ""

    @property
    def leaves_job_running(self) -> bool:
        """Whether the job may still be running, and is left for a worker to deal with."""
        return self.why == "unreachable" or bool(self.error and self.error["kind"] == "lost")


async def wait_for_outcome(
    job_end: Awaitable[JobStatus], deadline: float | None, cursor: Callable[[], dict[str, Any]]
) -> Outcome:
    """Wait until the job ends, the try's deadline passes, or an outage reaches its limit."""
    try:
        status = await asyncio.wait_for(job_end, deadline and deadline - time.time())
    except asyncio.TimeoutError:
        if not deadline or time.time() < deadline:  # It is a socket's timeout, say, and not the task's.
            raise
        return Outcome(why="deadline", cursor=cursor())
    except ClusterUnreachable as problem:
        return Outcome(why="unreachable", cursor=cursor(), problem=str(problem))
    error = status.error and {**status.error, "message": status.error["message"][:_LONGEST_MESSAGE], "traceback": None}
    return Outcome(why="ended", cursor=cursor(), state=status.state.name, error=error)
