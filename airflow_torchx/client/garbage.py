"""``gc``: finding and deleting what a job root no longer needs. Anything doubtful is kept."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from airflow_torchx.backends.batch import BatchClient
from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.backends.ray.gc import Collector
from airflow_torchx.backends.ray.store import RayJobStore
from airflow_torchx.client.native import NativeClient
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models.handle import is_ours
from airflow_torchx.runtime import disk_usage
from airflow_torchx.runtime.disk_usage import StoredJob
from airflow_torchx.runtime.job_root import shared_kind
from airflow_torchx.runtime.record import Manifest


class Garbage(NamedTuple):
    kind: str
    path: str
    links: list[str]
    size: int
    idle: float


def collector_for(client: ClusterClient) -> DiskCollector | Collector:
    if isinstance(client, NativeClient) and isinstance(client.scheduler, BatchClient):
        return DiskCollector(client, client.scheduler)
    if isinstance(client, NativeClient) and isinstance(client.store, RayJobStore):
        return client.store.collector()
    remedy = f"{client.cluster.scheduler} has no job folders of ours, so clean up with its own tools"
    raise InvalidJob(f"gc works on local, slurm, lsf and ray; {remedy}")


class DiskCollector:
    def __init__(self, client: NativeClient, scheduler: BatchClient) -> None:
        self._client, self._scheduler, self._host = client, scheduler, scheduler.host

    def find(
        self, age: float, *, checkpoints: bool, needed: Callable[[list[Manifest]], Collection[str]]
    ) -> list[Garbage]:
        """Return what nothing has used for ``age`` seconds: the folders of ended jobs, and what only they used.

        :param checkpoints: Include the default checkpoint folders. One that a user named is never included.
        :param needed: Returns the app ids of those jobs whose outcome a task may still ask for.
        """
        kept = needed(self._client.manifests())
        found = self._host.call(disk_usage.take_inventory, self._scheduler.store.roots)
        jobs, named = found["jobs"], [job["named"] for job in found["jobs"] if job["named"]]
        # Only a job's manifest says that a user named one of our folders for checkpoints, so such a job stays too.
        ours, protected = _Paths([*found["shared"], *(job["path"] for job in jobs)]), _Paths(named)
        candidates = [job for job in jobs if job["app_id"] not in kept and not ours.overlap(job["named"])]
        ended = [job for job in self._ended(candidates) if not protected.overlap(job["path"])]
        garbage = self._idle([("job", job["path"], job["links"]) for job in ended], age)

        going = {each.path for each in garbage}
        staying = [job for job in jobs if job["path"] not in going and is_ours(job["app_id"])]
        if any(job["uses"] is None for job in staying):
            return garbage  # A job whose manifest cannot be read may use anything.
        protected = _Paths([*named, *(path for job in staying for path in job["uses"] or ())])
        shared = [
            (kind, path) for path in found["shared"] if not protected.overlap(path) and (kind := shared_kind(path))
        ]
        return garbage + self._idle([(*each, []) for each in shared if checkpoints or each[0] != "checkpoints"], age)

    def delete(self, garbage: Sequence[Garbage], age: float) -> tuple[list[Garbage], list[OSError]]:
        """Delete what no job has used since it was found. Return what was deleted, and the errors that kept any."""
        deleted, errors = [], []
        for each in garbage:
            try:
                if self._host.call(disk_usage.discard, each.path, each.links, age):
                    deleted.append(each)
            except ClusterUnreachable as problem:
                if not isinstance(problem.__cause__, OSError):
                    raise
                errors.append(problem.__cause__)  # One folder that cannot be deleted must not keep the others.
        return deleted, errors

    def _ended(self, jobs: list[StoredJob]) -> list[StoredJob]:
        """Return the jobs that are known to have ended. An unlisted one may be another cluster's."""
        scheduler = self._client.cluster.scheduler
        jobs = [job for job in jobs if job["scheduler"] in (None, scheduler) and job["uses"] is not None]
        jobs = [job for job in jobs if is_ours(job["app_id"]) and job["path"].endswith(job["app_id"])]
        statuses = self._client.statuses([job["app_id"] for job in jobs])
        jobs = [job for job in jobs if statuses[job["app_id"]].ended or not statuses[job["app_id"]].exists]
        without_outcome = [job["app_id"] for job in jobs if not job["over"]]
        killed = self._scheduler.killed(self._client.observe(without_outcome)) if without_outcome else set()
        return [job for job in jobs if job["over"] or job["app_id"] in killed]

    def _idle(self, things: list[tuple[str, str, list[str]]], age: float) -> list[Garbage]:
        usages = self._host.call(disk_usage.measure, [path for _, path, _ in things])
        return [Garbage(*thing, **usage) for thing, usage in zip(things, usages, strict=True) if usage["idle"] >= age]


class _Paths:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(map(PurePosixPath, paths))
        self._above = {parent for path in self._paths for parent in path.parents}

    def overlap(self, text: str | None) -> bool:
        """Return whether a path is one of these, lies in one, or holds one."""
        path = PurePosixPath(text or "")
        return bool(text) and (path in self._above or not self._paths.isdisjoint((path, *path.parents)))
