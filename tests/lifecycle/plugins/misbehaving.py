"""Triggers that misbehave."""

import asyncio
from contextlib import suppress

from torchx.specs import AppState

from airflow_torchx.models.status import JobStatus
from airflow_torchx.triggers import TorchXTrigger


class RestlessTrigger(TorchXTrigger):
    """It gives its task back while the job runs, as when a job is requeued just after it was seen to end."""

    def serialize(self):
        return "misbehaving.RestlessTrigger", super().serialize()[1]

    async def _follow(self):
        with suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(super()._follow(), 5)
        return JobStatus(self.handle, AppState.UNKNOWN)


class MuteTrigger(TorchXTrigger):
    """It cancels the job at the deadline, and its event is lost, as when Airflow's backstop comes first."""

    def serialize(self):
        return "misbehaving.MuteTrigger", super().serialize()[1]

    async def _outcome(self):
        await super()._outcome()
        await self._follow()
        raise RuntimeError("the event is lost")
