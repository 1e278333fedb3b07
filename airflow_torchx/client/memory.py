"""Finds how much more memory to ask for, after a job has run out of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torchx.specs import Role

from airflow_torchx.backends.client import ClusterClient
from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.client.native import NativeClient
from airflow_torchx.exceptions import QueueFull
from airflow_torchx.models.job_spec import JobSpec, MoreMemory

#: A job is not run again for less than a tenth more. The site's limit is found to within 1/2**_HALVINGS of the request.
_LEAST_GROWTH, _HALVINGS = 1.1, 5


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
    scheduler = client.scheduler if isinstance(client, NativeClient) else None
    ask = partial(retry_during_outage, limit=client.cluster.options.outage_limit)
    last = with_memory(job, had)
    if not (ask(partial(scheduler.asks_for_memory, last)) if scheduler else job.asks_for_memory):
        default = scheduler.default_memory(scheduler_id) if scheduler and scheduler_id else None
        if not default:
            raise NoMoreMemory("it asks for no amount of memory that could be doubled; set memMB")
        had = MoreMemory(1.0, default)

    def allows(growth: float) -> bool:
        raised = with_memory(job, had._replace(factor=had.factor * growth))
        return not scheduler or ask(partial(scheduler.has_memory_for, raised))

    try:
        growth = largest_growth(allows)
    except QueueFull:  # The scheduler answers no other question meanwhile.
        growth = 2
    if not growth:
        raise NoMoreMemory("the cluster allows it no more memory")
    return had._replace(factor=had.factor * growth)


def largest_growth(allows: Callable[[float], bool]) -> float | None:
    """Return the largest factor up to 2 that is allowed, or None if that is too small to be worth a job."""
    # A cluster that refuses what it has just run has its nodes down or scaled away, and its answers mean nothing.
    if allows(2) or not allows(1):
        return 2
    low, high = _LEAST_GROWTH, 2.0
    if not allows(low):
        return None
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if allows(middle) else (low, middle)
    return low
