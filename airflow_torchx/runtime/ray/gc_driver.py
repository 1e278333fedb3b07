"""The driver of the short job through which ``gc`` reaches every node's disks. What may go is decided in ``gc.py``."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import socket
import sys
import time
from typing import TypedDict

from airflow_torchx.runtime import disk_usage, record, remote_ops
from airflow_torchx.runtime.ray.driver_config import discard, fetch_data, logs_folder, manifest_file
from airflow_torchx.runtime.ray.job_files import MARKS, job_file
from airflow_torchx.runtime.record import JobFolder, Manifest

#: Starts the id of this job, and the line of its log that holds the answer.
JOB_PREFIX, ANSWER = "torchx-gc-", "torchx-gc-answer:"
#: Seconds after which the log of an earlier job of this kind has been read.
_ANSWER_KEPT = 3600


class Entry(TypedDict):
    """A job's folder or logs, or something in a task's folder. Its path is a real one."""

    path: str
    #: The name of the job, or of the task's folder.
    owner: str
    in_task: bool
    #: Equal for the nodes that see it on a shared disk.
    stamp: str
    size: int
    idle: float


class Stock(TypedDict):
    host: str
    entries: list[Entry]
    #: What the drivers left in their jobs' folders, and those of the jobs whose record has ended.
    manifests: list[Manifest]
    ended: list[str]
    #: The real path of each ``checkpoint_dir``.
    real_paths: dict[str, str]


def take_stock(roots: list[str], checkpoint_dirs: list[str]) -> Stock:
    real_roots = sorted({os.path.realpath(remote_ops.expand(root)) for root in roots})
    # Tasks first: a job that arrives in between is then seen to use its own.
    in_tasks = [path for root in real_roots for path in _matching(root, "tasks/*/*")]
    jobs = [path for root in real_roots for path in _matching(root, "jobs/*")]
    manifests, ended = [], []
    for path in jobs:
        with contextlib.suppress(OSError, ValueError):
            manifests.append(record.decode(record.read(manifest_file(path)) or ""))
            if record.decode(record.read(JobFolder(path).record) or "")["ended"]:
                ended.append(os.path.basename(path))
    paths = [*in_tasks, *jobs, *_matching(os.path.realpath(logs_folder()), job_file("*", "").rstrip("/"))]
    entries = []
    for number, (path, usage) in enumerate(zip(paths, disk_usage.measure(paths))):
        in_task = number < len(in_tasks)
        with contextlib.suppress(FileNotFoundError):
            status, owner = os.lstat(path), os.path.basename(os.path.dirname(path) if in_task else path)
            stamp = f"{path}@{status.st_ino}@{status.st_ctime_ns}"
            entries.append(
                Entry(path=path, owner=owner, in_task=in_task, stamp=stamp, size=usage["size"], idle=usage["idle"])
            )
    folders = [*checkpoint_dirs, *(manifest["checkpoint_dir"] for manifest in manifests)]
    real_paths = {folder: os.path.realpath(os.path.expanduser(folder)) for folder in folders if folder}
    return Stock(host=socket.gethostname(), entries=entries, manifests=manifests, ended=ended, real_paths=real_paths)


def delete(paths: list[str], idle: float) -> dict[str, bool | str]:
    """Delete those of the paths that are still unused. Return for each whether it went, or the fault that kept it."""
    logs, outcomes = os.path.realpath(logs_folder()), {}
    outcome: bool | str
    for path in paths:
        name = os.path.basename(path)
        try:
            outcome = disk_usage.discard(path, [], idle)
            if outcome and path.startswith(f"{logs}/"):
                remote_ops.remove([*_matching(logs, f"{MARKS}/{name}@*"), *_rays_own_logs(name)])
        except OSError as error:
            outcome = f"on {socket.gethostname()}: {error}"
        outcomes[path] = outcome
    return outcomes


def _rays_own_logs(job_id: str) -> list[str]:
    logs = os.path.realpath(logs_folder())
    return [*_matching(logs, f"job-driver-{job_id}.log"), *_matching(logs, f"jobs/supervisor-{job_id}.log")]


def _matching(folder: str, pattern: str) -> list[str]:
    """Behind a link of the user's making, nothing is ours to delete."""
    return [path for path in sorted(glob.glob(f"{glob.escape(folder)}/{pattern}")) if os.path.realpath(path) == path]


def main(address: str) -> None:
    """Read ``[function, {node id, or "*" for all: arguments}]``, and print each live node's answer."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from airflow_torchx.runtime.ray import gc_driver  # Workers import its functions by the module's own name.

    ray.init(log_to_driver=False, logging_level="ERROR")
    name, arguments = json.loads(fetch_data(address))
    discard(address)
    for path in _rays_own_logs(f"{JOB_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(path) > _ANSWER_KEPT:
                os.unlink(path)
    task, calls = ray.remote(getattr(gc_driver, name)), {}
    for node in (node["NodeID"] for node in ray.nodes() if node["Alive"]):
        if given := arguments.get(node, arguments.get("*")):
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            calls[node] = task.options(num_cpus=0, scheduling_strategy=there).remote(*given)
    print(f"\n{ANSWER}{json.dumps(dict(zip(calls, ray.get(list(calls.values())))))}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
