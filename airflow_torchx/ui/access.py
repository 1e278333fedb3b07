"""Who may see what. Airflow checks no login for a plugin's routes, so each route depends on something here."""

from __future__ import annotations

from asyncio import to_thread
from typing import Annotated, NamedTuple

from fastapi import Depends, HTTPException, Query, Request

from airflow_torchx._compat.auth import GetUserDep, require_task_logs
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import Manifest, replica_name
from airflow_torchx.ui.job_view import JobView
from airflow_torchx.ui.status_cache import StatusCache
from airflow_torchx.ui.stream import Stream
from airflow_torchx.worker.lookup import TaskKey, look_up

_Id = Annotated[str, Query(min_length=1, max_length=250, pattern=r"^[^\x00]+$")]


class Viewer:
    def __init__(self, request: Request, user: GetUserDep) -> None:
        self._request, self._user = request, user

    def require_logs_of(self, dag_id: str) -> None:
        require_task_logs(self._request, self._user, dag_id)


ViewerDep = Annotated[Viewer, Depends()]


def permitted_dag(viewer: ViewerDep, dag_id: _Id) -> str:
    viewer.require_logs_of(dag_id)
    return dag_id


def sighting(
    dag_id: Annotated[str, Depends(permitted_dag)],
    run_id: _Id,
    task_id: _Id,
    map_index: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
) -> JobView:
    task = TaskKey(dag_id, run_id, task_id, map_index)
    row = look_up(task)
    if row is None:
        raise HTTPException(404, "There is no such task instance.")
    if row.fault:
        raise TorchXError(row.fault)
    return JobView.of(task, row)


SightingDep = Annotated[JobView, Depends(sighting)]
AttemptNumber = Annotated[int | None, Query(ge=0)]


async def permitted_manifest(viewer: Viewer, seen: JobView, board: StatusCache, app_id: str) -> Manifest | None:
    """A sensor may watch another DAG's job, whose logs are still that DAG's."""
    manifest = await board.manifest(app_id)
    owner = manifest["labels"].get("dag_id") if manifest else None
    if owner and owner != seen.task.dag_id:
        await to_thread(viewer.require_logs_of, owner)
    return manifest


class ViewedJob(NamedTuple):
    board: StatusCache
    app_id: str
    manifest: Manifest | None

    async def status(self) -> JobStatus:
        return (await self.board.statuses([self.app_id]))[self.app_id]

    async def replicas(self) -> list[str]:
        replicas = self.manifest["replicas"] if self.manifest else (await self.status()).replicas
        return [replica_name(each["role"], each["replica"]) for each in replicas]

    async def stream(self, replica: str, name: str) -> Stream:
        if replica not in await self.replicas():
            raise HTTPException(404, "The job has no such replica.")
        return Stream(self.board.client, self.app_id, replica, name)


async def viewed_job(viewer: ViewerDep, seen: SightingDep, attempt: AttemptNumber = None) -> ViewedJob:
    app_id = seen.app_id(seen.chosen(attempt)) if seen.jobs else None
    if not app_id:
        raise HTTPException(404, "The task has no such job on its cluster.")
    board = await to_thread(seen.board)
    return ViewedJob(board, app_id, await permitted_manifest(viewer, seen, board, app_id))


JobDep = Annotated[ViewedJob, Depends(viewed_job)]
