"""A trigger that gives its task back while the job runs, as when a job is requeued just after it was seen to end."""

import asyncio
from contextlib import suppress

from airflow_torchx.triggers.torchx import Outcome, TorchXTrigger


class RestlessTrigger(TorchXTrigger):
    def serialize(self):
        return "restless.RestlessTrigger", super().serialize()[1]

    async def _follow(self):
        with suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(super()._follow(), 5)
        return Outcome(why="ended", cursor=self._bookmark.cursor)
