"""Cancelling a job and seeing it end. The cancel is repeated, as a submission that was on its way may land after it."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import lru_cache, partial

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.backends.outage_retry import Outage, retry_during_outage
from airflow_torchx.client.poller import follow_async
from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.exceptions import ClusterUnreachable, JobOnAnotherHost
from airflow_torchx.models.options import Options
from airflow_torchx.models.status import JobStatus

#: Seconds after which a cancel that had no effect is sent again.
_CANCEL_AGAIN = 10.0

_OnLines = Callable[[list[str]], Awaitable[None]]


def cancel(
    client: ClusterClient,
    app_id: str,
    *,
    ended: bool = False,
    timeout: float | None = None,
    on_sent: Callable[[], object] = lambda: None,
) -> JobStatus:
    """Cancel a job, and return its status once it has ended. A new job can then replace it.

    :param ended: See ``ClusterClient.stop``.
    :param timeout: Seconds after which this raises ``ClusterUnreachable``. The default is the outage limit.
    :param on_sent: Called each time that the scheduler has taken the cancel.
    """
    wait = Outage(client.cluster.options.outage_limit if timeout is None else timeout)
    while True:
        retry_during_outage(partial(client.stop, app_id, ended=ended), wait.remaining)
        on_sent()
        for update in follow(client, Watch(app_id, logs=False, interval=1), min(_CANCEL_AGAIN, wait.remaining)):
            if update.status and update.status.ended:
                return update.status
        _raise_at_limit(wait, client.handle(app_id))


async def cancel_async(connect: Callable[[], Awaitable[ClusterClient]], watch: Watch, on_lines: _OnLines) -> None:
    """Cancel a job from an event loop, holding no thread while it ends. The job's last lines go to ``on_lines``.

    Nobody else would cancel the job, so every error is waited out like an outage, also one from ``connect``.
    """
    wait = Outage(Options.model_fields["outage_limit"].default)
    ending: asyncio.Task[None] | None = None
    try:
        while True:
            try:
                client = await connect()
                wait.limit, threads = client.cluster.options.outage_limit, _threads(client.cluster.identity)
                await asyncio.get_running_loop().run_in_executor(threads, client.stop, watch.app_id)
                if not ending or (ending.done() and ending.exception()):
                    ending = asyncio.create_task(_follow_to_end(client, watch, on_lines))
                await asyncio.wait([ending], timeout=_CANCEL_AGAIN)
                if ending.done():
                    return ending.result()
            except JobOnAnotherHost:
                raise
            except Exception as error:
                await asyncio.sleep(min(wait.pause(str(error) or repr(error)), _CANCEL_AGAIN))
            else:
                _raise_at_limit(wait, client.handle(watch.app_id))
    finally:
        if ending:
            ending.cancel()


def _raise_at_limit(wait: Outage, handle: str) -> None:
    if wait.remaining <= 0:
        raise ClusterUnreachable(f"{handle} was cancelled, but not seen to end in {wait.limit:g} s")


async def _follow_to_end(client: ClusterClient, watch: Watch, on_lines: _OnLines) -> None:
    async with aclosing(follow_async(client.cluster, watch)) as updates:
        async for update in updates:
            await on_lines(update.lines)


@lru_cache(maxsize=64)
def _threads(cluster: str) -> ThreadPoolExecutor:
    """Return a cluster's own threads, so that one that hangs delays no other cluster's cancels."""
    return ThreadPoolExecutor(4, thread_name_prefix="torchx-stop")
