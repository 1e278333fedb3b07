"""The dependencies that authorize a request and find its job. Airflow checks no login for a plugin's routes."""

from asyncio import to_thread
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from fastapi import Depends, HTTPException, Query

from airflow_torchx._compat.auth import Viewer
from airflow_torchx._compat.database import TaskKey, look_up
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import Manifest, replica_name
from airflow_torchx.ui.items import item_stream, read_items
from airflow_torchx.ui.job_view import JobView
from airflow_torchx.ui.logs import Stream
from airflow_torchx.ui.status_cache import StatusCache

ITEM_PREFIX = "item "

_Id = Annotated[str, Query(min_length=1, max_length=250, pattern=r"^[^\x00]+$")]
AttemptNumber = Annotated[int | None, Query(ge=0)]
ViewerDep = Annotated[Viewer, Depends(Viewer)]


def permitted_dag(viewer: ViewerDep, dag_id: _Id) -> str:
    viewer.require_logs(dag_id)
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


async def permitted_manifests(
    viewer: Viewer, dag_id: str, cache: StatusCache, app_ids: Sequence[str]
) -> dict[str, Manifest]:
    """Return the manifests that exist. If a sensor watches another DAG's job, the user needs access to that too."""
    manifests = await cache.manifests(app_ids)
    for owner in {manifest["labels"].get("dag_id", dag_id) for manifest in manifests.values()} - {dag_id}:
        await to_thread(viewer.require_logs, owner)
    return manifests


class RequestedJob(NamedTuple):
    cache: StatusCache
    app_id: str
    manifest: Manifest | None

    async def status(self) -> JobStatus:
        return (await self.cache.statuses([self.app_id]))[self.app_id]

    async def replicas(self) -> list[str]:
        fixed = self.manifest if self.manifest and not self.manifest.get("array") else None
        replicas = fixed["replicas"] if fixed else (await self.status()).replicas
        return [replica_name(each["role"], each["replica"]) for each in replicas]

    async def stream(self, replica: str, name: str) -> Stream:
        """Return a stream of a replica, as in ``worker/0``, or of an item, as in ``item 17``."""
        client = self.cache.client
        if replica in await self.replicas():
            return Stream(client, self.app_id, replica, name)
        for item in await self.cache.run(read_items, client, self.app_id, await self.status()):
            if replica == f"{ITEM_PREFIX}{item.index}":
                return item_stream(client, item, name)
        raise HTTPException(404, "The job has no such replica or item.")


async def requested_job(viewer: ViewerDep, view: ViewDep, attempt: AttemptNumber = None) -> RequestedJob:
    if not view.jobs:
        raise HTTPException(404, "The task has no job.")
    cache, app_id = await to_thread(view.locate, view.job_index(attempt))
    manifests = await permitted_manifests(viewer, view.task.dag_id, cache, [app_id])
    return RequestedJob(cache, app_id, manifests.get(app_id))


JobDep = Annotated[RequestedJob, Depends(requested_job)]
