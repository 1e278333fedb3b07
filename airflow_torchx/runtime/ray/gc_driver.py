"""Listing and deleting files on one of Ray's nodes, for ``backends/ray/gc.py``."""

from __future__ import annotations

import contextlib
import os
import socket
from typing import TypedDict

from airflow_torchx.runtime import atomic_files, disk_usage, record, remote_ops
from airflow_torchx.runtime.job_root import BUILT_KINDS, JobRoot, shared_kind
from airflow_torchx.runtime.ray.driver_config import logs_folder, manifest_file
from airflow_torchx.runtime.ray.job_files import MARKERS, job_file
from airflow_torchx.runtime.ray.node_driver import matching, rays_own_logs
from airflow_torchx.runtime.record import JobFolder, Manifest


class Entry(TypedDict):
    """A job's folder or logs, or something that jobs share. Its path has no symbolic link."""

    path: str
    #: The name of the job, of the task's folder, or of the folder in the store.
    owner: str
    #: Whether it is in a task's folder or in the store, and so not one job's.
    shared: bool
    #: Equal on all nodes that see the same file on a shared disk.
    identity: str
    size: int
    idle: float


class NodeInventory(TypedDict):
    host: str
    entries: list[Entry]
    #: The manifests in the jobs' folders, and the app ids of the jobs whose record has ended.
    manifests: list[Manifest]
    ended: list[str]
    #: The real path of each ``checkpoint_dir``.
    real_paths: dict[str, str]


def take_node_inventory(roots: list[str], checkpoint_dirs: list[str]) -> NodeInventory:
    real_roots = sorted({JobRoot(os.path.realpath(remote_ops.expand(root))) for root in roots})
    # Tasks first: a job that arrives in between is then seen to use its own.
    in_tasks = [path for root in real_roots for path in matching(root.tasks, "*/*")]
    built = [path for root in real_roots for path in matching(root.store, "*") if shared_kind(path) in BUILT_KINDS]
    jobs = [path for root in real_roots for path in matching(root.jobs, "*")]
    manifests, ended = [], []
    for path in jobs:
        with contextlib.suppress(OSError, ValueError):
            manifests.append(record.decode(atomic_files.read(manifest_file(path)) or ""))
            if record.decode(atomic_files.read(JobFolder(path).record) or "")["ended"]:
                ended.append(os.path.basename(path))
    paths = [*in_tasks, *built, *jobs, *matching(logs_folder(), job_file("*", "").rstrip("/"))]
    entries = []
    for number, (path, usage) in enumerate(zip(paths, disk_usage.measure(paths))):
        owner = os.path.basename(os.path.dirname(path) if number < len(in_tasks) else path)
        shared = number < len(in_tasks) + len(built)
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path)
            identity = f"{path}@{status.st_ino}@{status.st_ctime_ns}"
            entries.append(Entry(path=path, owner=owner, shared=shared, identity=identity, **usage))
    folders = [*checkpoint_dirs, *(manifest["checkpoint_dir"] for manifest in manifests)]
    real_paths = {folder: os.path.realpath(os.path.expanduser(folder)) for folder in folders if folder}
    host = socket.gethostname()
    return NodeInventory(host=host, entries=entries, manifests=manifests, ended=ended, real_paths=real_paths)


def delete(paths: list[str], idle: float) -> dict[str, bool | str]:
    """Delete the paths that are still unused. Return for each whether it was deleted, or an error message."""
    logs, outcomes = logs_folder(), {}
    outcome: bool | str
    for path in paths:
        name = os.path.basename(path)
        try:
            outcome = disk_usage.discard(path, [], idle)
            if outcome and path.startswith(f"{logs}/"):
                remote_ops.remove([*matching(logs, f"{MARKERS}/{name}@*"), *rays_own_logs(name)])
        except OSError as error:
            outcome = f"on {socket.gethostname()}: {error}"
        outcomes[path] = outcome
    return outcomes
