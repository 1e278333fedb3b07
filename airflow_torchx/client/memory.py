"""Finds how much more memory to ask for, after a job has run out of it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torchx.specs import Role

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.client.native import NativeClient
from airflow_torchx.exceptions import QueueFull
from airflow_torchx.models.job_spec import JobSpec, MoreMemory

#: A job is not run again for less than a tenth more.
_LEAST_GROWTH = 1.1


class NoMoreMemory(Exception):
    """The job cannot be given more. The message says why."""


def with_memory(job: JobSpec, more: MoreMemory) -> JobSpec:
    """Return the task's job with its roles' memory raised. A backend raises what is written in its own options."""

    def raised(role: Role) -> Role:
        size = role.resource
        return replace(role, resource=replace(size, memMB=more.times(size.memMB))) if size.memMB > 0 else role

    if more == job.more_memory:
        return job
    return replace(job, app=replace(job.app, roles=list(map(raised, job.app.roles))), more_memory=more)


def more_memory(client: ClusterClient, job: JobSpec, had: MoreMemory, scheduler_id: str | None) -> MoreMemory:
    """Return twice what the task's last job ``had``, or as much of that as the site allows."""
    if not _asks_for_memory(client, with_memory(job, had)):
        default = isinstance(client, NativeClient) and scheduler_id and client.scheduler.default_memory(scheduler_id)
        if not default:
            raise NoMoreMemory("it asks for no amount of memory that could be doubled; set memMB")
        had = MoreMemory(1.0, default)
    factor = largest_allowed(partial(_allows, client, job, had.default), had.factor, 2 * had.factor)
    if factor < had.factor * _LEAST_GROWTH:
        raise NoMoreMemory("the cluster allows it no more memory")
    return had._replace(factor=factor)


def with_allowed_memory(client: ClusterClient, job: JobSpec, more: MoreMemory) -> JobSpec:
    """Raise the job's memory as far as its cluster allows. A retry or a fallback may have changed both."""
    if more.factor == 1:
        return job
    default = None if _asks_for_memory(client, job) else more.default
    factor = largest_allowed(partial(_allows, client, job, default), 1, more.factor)
    return with_memory(job, MoreMemory(factor, default))


def largest_allowed(allows: Callable[[float], bool], low: float, high: float) -> float:
    """Return the largest number that is allowed between two, to within a 32nd of their distance."""
    # A cluster that refuses what it has just run has its nodes down or scaled away, and its answers mean nothing.
    if allows(high) or not allows(low):
        return high
    for _ in range(5):
        middle = (low + high) / 2
        low, high = (middle, high) if allows(middle) else (low, middle)
    return low


def _asks_for_memory(client: ClusterClient, job: JobSpec) -> bool:
    return client.scheduler.asks_for_memory(job) if isinstance(client, NativeClient) else job.asks_for_memory


def _allows(client: ClusterClient, job: JobSpec, default: str | None, factor: float) -> bool:
    if isinstance(client, NativeClient):
        ask = partial(client.scheduler.has_memory_for, with_memory(job, MoreMemory(factor, default)))
        with suppress(QueueFull):  # A scheduler whose queue is full does not say.
            return retry_during_outage(ask, client.cluster.options.outage_limit)
    return True
