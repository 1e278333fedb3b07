"""Gathers the members of a mapped task, from Airflow's database and from one poll of each cluster."""

import threading
from asyncio import to_thread
from collections import defaultdict
from typing import Any, NamedTuple

from cachetools import TLRUCache, cached
from torchx.specs import AppState

from airflow_torchx._compat.auth import Viewer
from airflow_torchx._compat.database import TaskKey, TaskRow, look_up, read_xcoms
from airflow_torchx._compat.mapped import MappedInstance, mapped_instances
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.status import ENDED, headline
from airflow_torchx.runtime.record import replica_name
from airflow_torchx.task.decisions import OUT_OF_TIME
from airflow_torchx.ui.access import permitted_manifests
from airflow_torchx.ui.job_view import JobView
from airflow_torchx.ui.logs import Stream
from airflow_torchx.ui.status_cache import PERIOD, StatusCache
from airflow_torchx.ui.sweep_table import Member, arguments_of

_FINISHED_SECONDS = 300
_WITHOUT_A_JOB = {"success": "SUCCEEDED", "failed": "FAILED", "skipped": "SKIPPED", "upstream_failed": "NOT_RUN"}


class _Stored(NamedTuple):
    view: JobView
    result: Any


async def mapped_members(viewer: Viewer, task: TaskKey) -> tuple[dict[StatusCache | None, list[Member]], str | None]:
    """Return the members by cluster, and why some cluster could not be asked, if so."""
    members: dict[StatusCache | None, list[Member]] = defaultdict(list)
    jobs: dict[StatusCache, list[tuple[str, Member]]] = defaultdict(list)
    problems = []

    def read_database() -> None:
        for instance in mapped_instances(task):
            view, result = _stored(instance)
            member, cache = _member(instance, view, result), None
            try:
                if view.jobs and not (view.is_cleared or view.refusal(-1)):
                    cache, app_id = view.locate(-1)
                    jobs[cache].append((app_id, member))
            except TorchXError as error:
                problems.append(error)
            members[cache].append(member)

    await to_thread(read_database)
    for cache, on_cluster in jobs.items():
        try:
            await _add_from_cluster(viewer, task, cache, on_cluster)
        except TorchXError as error:
            problems.append(error)
    return members, str(problems[0]) if problems else None


@cached(
    TLRUCache(4096, lambda _, stored, now: now + (_FINISHED_SECONDS if stored.view.row.finished else PERIOD)),
    key=lambda instance: (instance.key, instance.state, instance.try_number),
    lock=threading.Lock(),
)
def _stored(instance: MappedInstance) -> _Stored:
    row = look_up(instance.key) or TaskRow(None, None)
    result = read_xcoms(instance.key, ["result"]).get("result") if row.finished else None
    return _Stored(JobView.of(instance.key, row), result)


def _member(instance: MappedInstance, view: JobView, result: Any) -> Member:
    index, arguments = instance.key.map_index, arguments_of(instance.fields)
    if view.is_cleared or not view.jobs:
        return Member(index, _WITHOUT_A_JOB.get(instance.state or "", "NOT_STARTED"), view.row.error, arguments)
    job = view.jobs[-1]
    message = (job["message"] or view.refusal(-1) or "").partition("\n")[0] or None
    if view.cancel_reason(-1) == OUT_OF_TIME:
        return Member(index, "TIMED_OUT", None, arguments, ended=True)
    return Member(index, job["state"], message, arguments, result, ended=AppState[job["state"]] in ENDED)


async def _add_from_cluster(viewer: Viewer, task: TaskKey, cache: StatusCache, jobs: list[tuple[str, Member]]) -> None:
    manifests = await permitted_manifests(viewer, task.dag_id, cache, [app_id for app_id, _ in jobs])
    statuses = await cache.statuses([app_id for app_id, member in jobs if not member.ended])
    for app_id, member in jobs:
        if manifest := manifests.get(app_id):
            first = manifest["replicas"][0]
            member.metrics_file = Stream(cache.client, app_id, replica_name(first["role"], first["replica"]), "metrics")
            member.has_own_job = True
        if (status := statuses.get(app_id)) and status.exists:
            member.state, member.result, member.ended = status.state.name, status.result, status.ended
            member.message = headline(status.error) if status.error else status.reason or None
