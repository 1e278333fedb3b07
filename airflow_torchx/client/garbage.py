"""What may be deleted from a job root. In any doubt, a thing stays."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from airflow_torchx.backends.batch import BatchAdapter
from airflow_torchx.models.handle import is_ours
from airflow_torchx.runtime import disk_usage
from airflow_torchx.runtime.disk_usage import StoredJob

#: The names that we give to shared things. Whatever else lies among them is somebody's own.
_KINDS = {
    "workspace": re.compile(r".*/store/[0-9a-f]+\.tar\.gz"),
    "runtime": re.compile(r".*/store/[0-9a-f]+\.pyz"),
    "bytecode": re.compile(r".*/store/[0-9a-f]+\.pyz\.cache"),
    "working folder": re.compile(r".*/tasks/[^/]+-tx[0-9a-f]+/(work|workspace-[0-9a-f]+(\.\w+)*)"),
    "job index": re.compile(r".*/tasks/[^/]+-tx[0-9a-f]+/latest-job"),
    "checkpoints": re.compile(r".*/tasks/[^/]+-tx[0-9a-f]+/checkpoints"),
}


class Garbage(NamedTuple):
    kind: str
    path: str
    links: list[str]
    size: int
    idle: float


def find_garbage(
    adapter: BatchAdapter, age: float, *, checkpoints: bool = False, needed: Collection[str] = ()
) -> list[Garbage]:
    """Return what nothing has used for ``age`` seconds: the folders of ended jobs, and what only they used.

    :param checkpoints: Include the default checkpoint folders. One that a user named is never included.
    :param needed: App ids of jobs whose outcome a task may still ask for.
    """
    stock = adapter.call(disk_usage.take_stock, [adapter.cluster.job_root, adapter.cluster.index_root])
    jobs, named = stock["jobs"], [job["named"] for job in stock["jobs"] if job["named"]]
    # A job's manifest is the only note that a folder among ours was named by a user, so such a job stays too.
    ours = _Paths([*stock["shared"], *(job["path"] for job in jobs)])
    candidates = [job for job in jobs if job["app_id"] not in needed and not ours.overlap(job["named"])]
    protected = _Paths(named)
    ended = [job for job in _ended(adapter, candidates) if not protected.overlap(job["path"])]
    garbage = _idle(adapter, [("job", job["path"], job["links"]) for job in ended], age)

    going = {each.path for each in garbage}
    staying = [job for job in jobs if job["path"] not in going and is_ours(job["app_id"])]
    if any(job["uses"] is None for job in staying):
        return garbage  # A job whose manifest cannot be read may use anything.
    protected = _Paths([*named, *(path for job in staying for path in job["uses"] or ())])
    shared = [(_kind(path), path) for path in stock["shared"] if not protected.overlap(path)]
    wanted = _KINDS.keys() - (() if checkpoints else {"checkpoints"})
    return garbage + _idle(adapter, [(kind, path, []) for kind, path in shared if kind in wanted], age)


def delete(adapter: BatchAdapter, garbage: Garbage, age: float) -> bool:
    """Delete one thing, unless a job has taken it up since it was found. Return whether it went."""
    return adapter.call(disk_usage.discard, garbage.path, garbage.links, age)


def _ended(adapter: BatchAdapter, jobs: list[StoredJob]) -> list[StoredJob]:
    """A scheduler's silence is not enough: clusters may share a root, and not know each other's jobs."""
    jobs = [job for job in jobs if job["scheduler"] in (None, adapter.cluster.scheduler) and job["uses"] is not None]
    jobs = [job for job in jobs if is_ours(job["app_id"]) and job["path"].endswith(job["app_id"])]
    statuses = adapter.statuses([job["app_id"] for job in jobs])
    jobs = [job for job in jobs if statuses[job["app_id"]].ended or not statuses[job["app_id"]].exists]
    silent = {job["app_id"]: job["path"] for job in jobs if not job["over"]}
    killed = adapter.killed(silent) if silent else set()
    return [job for job in jobs if job["over"] or job["app_id"] in killed]


def _idle(adapter: BatchAdapter, things: list[tuple[str, str, list[str]]], age: float) -> list[Garbage]:
    usages = adapter.call(disk_usage.measure, [path for _, path, _ in things])
    return [Garbage(*thing, **usage) for thing, usage in zip(things, usages, strict=True) if usage["idle"] >= age]


def _kind(path: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(path)), "")


class _Paths:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(map(PurePosixPath, paths))
        self._above = {parent for path in self._paths for parent in path.parents}

    def overlap(self, text: str | None) -> bool:
        """Tell whether a path is one of these, lies in one, or holds one."""
        path = PurePosixPath(text or "")
        return bool(text) and (path in self._above or not self._paths.isdisjoint((path, *path.parents)))
