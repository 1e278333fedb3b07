"""The dependencies that authorize a request and find its job. Airflow checks no login for a plugin's routes."""

from asyncio import to_thread
from collections.abc import Callable
from typing import Annotated, NamedTuple

from fastapi import Depends, HTTPException, Query

from airflow_torchx._compat.auth import log_authorizer
from airflow_torchx._compat.database import TaskKey, look_up
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import Manifest, replica_name
from airflow_torchx.ui.job_view import JobView
from airflow_torchx.ui.logs import Stream
from airflow_torchx.ui.status_cache import StatusCache

_Id = Annotated[str, Query(min_length=1, max_length=250, pattern=r"^[^\x00]+$")]
AttemptNumber = Annotated[int | None, Query(ge=0)]
Authorizer = Annotated[Callable[[str], None], Depends(log_authorizer)]


def permitted_dag(authorize: Authorizer, dag_id: _Id) -> str:
    authorize(dag_id)
    return dag_id


def requested_view(
    dag_id: Annotated[str, Depends(permitted_dag)],
    run_id: _Id,
    task_id: _Id,
    map_index: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
) -> JobView:
    task = TaskKey(dag_id, run_id, task_id, map_index)
    row = look_up(task)
    if row is None:
        raise HTTPException(404, "There is no such task instance.")
    if row.error:
        raise TorchXError(row.error)
    return JobView.of(task, row)


ViewDep = Annotated[JobView, Depends(requested_view)]


async def permitted_manifest(authorize: Authorizer, view: JobView, cache: StatusCache, app_id: str) -> Manifest | None:
    """Return a job's manifest. If a sensor watches another DAG's job, the user needs access to that DAG too."""
    manifest = await cache.manifest(app_id)
    owner = manifest["labels"].get("dag_id") if manifest else None
    if owner and owner != view.task.dag_id:
        await to_thread(authorize, owner)
    return manifest


class RequestedJob(NamedTuple):
    cache: StatusCache
    app_id: str
    manifest: Manifest | None

    async def status(self) -> JobStatus:
        return (await self.cache.statuses([self.app_id]))[self.app_id]

    async def replicas(self) -> list[str]:
        replicas = self.manifest["replicas"] if self.manifest else (await self.status()).replicas
        return [replica_name(each["role"], each["replica"]) for each in replicas]

    async def stream(self, replica: str, name: str) -> Stream:
        if replica not in await self.replicas():
            raise HTTPException(404, "The job has no such replica.")
        return Stream(self.cache.client, self.app_id, replica, name)


async def requested_job(authorize: Authorizer, view: ViewDep, attempt: AttemptNumber = None) -> RequestedJob:
    app_id = view.app_id(view.job_index(attempt)) if view.jobs else None
    if not app_id:
        raise HTTPException(404, "The task has no such job on its cluster.")
    cache = await to_thread(view.status_cache)
    return RequestedJob(cache, app_id, await permitted_manifest(authorize, view, cache, app_id))


JobDep = Annotated[RequestedJob, Depends(requested_job)]
