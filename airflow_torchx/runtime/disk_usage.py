"""Listing, measuring and deleting what job roots hold. ``client/garbage.py`` decides what may be deleted."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from typing import TypedDict

from airflow_torchx.runtime import atomic_files, record, remote_ops
from airflow_torchx.runtime.job_root import BUILT_KINDS, JobRoot, TaskFolder, shared_kind
from airflow_torchx.runtime.record import JobFolder, Manifest


class StoredJob(TypedDict):
    app_id: str
    path: str
    #: None if it was never submitted.
    scheduler: str | None
    #: The links to it from other roots.
    links: list[str]
    #: Whether its files show that it has ended or was withdrawn, whatever the scheduler reports.
    over: bool
    #: The shared paths that it uses; None if its files cannot be read.
    uses: list[str] | None
    #: A ``checkpoint_dir`` that the user named.
    named: str | None


class Inventory(TypedDict):
    """The contents of job roots. Links in all paths are resolved, so that they can be compared."""

    jobs: list[StoredJob]
    #: What lies in ``store/`` and in each folder of ``tasks/``.
    shared: list[str]


class Usage(TypedDict):
    size: int
    #: Seconds since anything in it changed.
    idle: float


def take_inventory(roots: list[str]) -> Inventory:
    real_roots = sorted({JobRoot(os.path.realpath(remote_ops.expand(root))) for root in roots})
    # Shared files first: a job that arrives in between is then seen to use them.
    folders = [folder for root in real_roots for folder in (root.store, *_children(root.tasks))]
    # What lies behind a user's link is not ours to delete.
    shared = [path for folder in folders if os.path.realpath(folder) == folder for path in _children(folder)]
    jobs: dict[str, StoredJob] = {}
    for entry in (entry for root in real_roots for entry in _children(root.jobs)):
        path = os.path.realpath(entry)
        if path not in jobs:
            jobs[path] = _job(os.path.basename(entry), path)
        if os.path.islink(entry):
            jobs[path]["links"].append(entry)
    return Inventory(jobs=list(jobs.values()), shared=shared)


def measure(paths: list[str]) -> list[Usage]:
    """Return the size and the idle time of each file or folder."""
    usages = []
    for path in paths:
        size, changed = 0, 0.0
        for status in _statuses(path):
            size += status.st_size if stat.S_ISREG(status.st_mode) else 0
            changed = max(changed, status.st_mtime)
        usages.append(Usage(size=size, idle=time.time() - changed if changed else 0.0))
    return usages


def discard(path: str, links: list[str], idle: float) -> bool:
    """Delete a path and the links to it, unless it was used in the last ``idle`` seconds. Return whether it did."""
    if measure([path])[0]["idle"] < idle:
        return False
    if shared_kind(path) in BUILT_KINDS and not path.endswith(".deleted"):
        remote_ops.remove([f"{path}.deleted"])
        with contextlib.suppress(FileNotFoundError):
            os.rename(path, f"{path}.deleted")
        path += ".deleted"
    remote_ops.remove([path, *links])
    parent = os.path.dirname(path)
    if os.path.dirname(parent) == JobRoot.of(parent).tasks:
        with contextlib.suppress(OSError):  # Delete a task's folder once it is empty.
            os.rmdir(parent)
    return True


def _job(app_id: str, path: str) -> StoredJob:
    folder = JobFolder(path)
    job = StoredJob(app_id=app_id, path=path, scheduler=None, links=[], over=False, uses=None, named=None)
    with contextlib.suppress(OSError, ValueError):
        texts = map(atomic_files.read, (folder.manifest, folder.record))
        manifest, status = (text and record.decode(text) for text in texts)
        job["over"] = bool(status and status["ended"]) or os.path.exists(folder.withdrawn)
        if manifest:
            job["scheduler"], job["named"] = manifest["scheduler"], _named_checkpoints(manifest, path)
            job["uses"] = [os.path.realpath(used) for used in manifest["uses"]]
        elif os.path.exists(folder.request) and not os.path.exists(folder.submitting):
            # A driver made this folder. Its manifest is with Ray, so any task's folder may be its own.
            job["scheduler"] = "ray"
            job["uses"] = [] if job["over"] else [os.path.realpath(JobRoot.of(path).tasks)]
        else:
            job["over"], job["uses"] = True, []
    return job


def _named_checkpoints(manifest: Manifest, path: str) -> str | None:
    checkpoints = manifest["checkpoint_dir"]
    if not checkpoints or checkpoints in (TaskFolder(used).checkpoints for used in manifest["uses"]):
        return None
    # A relative one starts where the job does, which may be in its task's folder.
    return os.path.realpath(os.path.join(path, os.path.expanduser(checkpoints)))


def _children(folder: str) -> list[str]:
    try:
        return sorted(f"{folder}/{name}" for name in os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _statuses(path: str) -> Iterator[os.stat_result]:
    """Yield the status of a path and of everything below it, following no link."""
    waiting = [path]
    while waiting:
        path = waiting.pop()
        with contextlib.suppress(FileNotFoundError, PermissionError):
            status = os.lstat(path)
            yield status
            if stat.S_ISDIR(status.st_mode):
                waiting += (f"{path}/{name}" for name in os.listdir(path))
