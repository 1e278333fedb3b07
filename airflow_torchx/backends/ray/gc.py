"""``gc`` on Ray: what may be deleted from the nodes' disks. In any doubt, a thing stays."""

from __future__ import annotations

import json
import posixpath
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from uuid import uuid4

from airflow_torchx.backends.ray.dashboard import Dashboard, package_named
from airflow_torchx.backends.ray.request import MANIFEST, driver_command, home_relative, manifest_in
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.handle import is_ours
from airflow_torchx.runtime.ray import gc_driver
from airflow_torchx.runtime.ray.gc_driver import ANSWER, JOB_PREFIX, Entry, Stock
from airflow_torchx.runtime.record import Manifest
from airflow_torchx.transport.runtime_zip import runtime

_IN_TASK = {"working folder": r"work|workspace-[0-9a-f]+(\.\w+)*", "checkpoints": "checkpoints"}
#: Seconds for the nodes to go through their disks.
_LONGEST_SWEEP = 3600


class RayGarbage(NamedTuple):
    kind: str
    #: As ``host:path``.
    path: str
    size: int
    idle: float
    node: str
    #: The job whose folder or logs these are.
    app_id: str | None


class Collector:
    """Ray's API deletes no file, so finding and deleting each take one short job, which visits the nodes."""

    def __init__(self, dashboard: Dashboard, roots: Sequence[str], ray_python: str) -> None:
        self._dashboard, self._roots, self._ray_python = dashboard, roots, ray_python

    def find(
        self, age: float, *, checkpoints: bool, needed: Callable[[list[Manifest]], Collection[str]]
    ) -> list[RayGarbage]:
        """Return what nothing has used for ``age`` seconds: ended jobs' folders and logs, and what only they used.

        :param checkpoints: Include the default checkpoint folders. One that a user named is never included.
        :param needed: Gives the app ids of those jobs whose outcome a task may still ask for.
        """
        before = self._dashboard.jobs().values()
        for job in before:
            # Only those of earlier runs: Ray brings back a job that is deleted just as it ends, and calls it failed.
            if job.id.startswith(JOB_PREFIX) and job.ended_at and time.time() - job.ended_at > _LONGEST_SWEEP:
                self._dashboard.forget(job.id)
        listed = [manifest_in(job.metadata) for job in before if MANIFEST in job.metadata]
        roots = {posixpath.dirname(posixpath.dirname(task)) for each in listed for task in _task_folders(each)}
        roots.update(map(home_relative, self._roots))
        folders = list({each["checkpoint_dir"] for each in listed})
        stocks: dict[str, Stock] = self._on_nodes(gc_driver.take_stock, {"*": [sorted(roots), folders]})

        jobs = {job.id: job for job in self._dashboard.jobs().values() if MANIFEST in job.metadata}
        manifests = {each["app_id"]: each for stock in stocks.values() for each in stock["manifests"]}
        manifests |= {job.id: manifest_in(job.metadata) for job in jobs.values()}
        # Ray's silence is not enough: clusters may share a root, and not know each other's jobs.
        ended = {app_id for stock in stocks.values() for app_id in stock["ended"] if app_id not in jobs}
        ended |= {job.id for job in jobs.values() if job.ended}
        ended -= set(needed(list(manifests.values())))
        return choose(stocks, manifests, ended, age, checkpoints=checkpoints)

    def delete(self, garbage: Sequence[RayGarbage], age: float) -> tuple[list[RayGarbage], list[OSError]]:
        """Delete what no job has taken up since it was found. Return what went, and the faults that kept the rest."""
        paths = defaultdict(list)
        for each in garbage:
            paths[each.node].append(_on_node(each))
        orders = {node: [here, age] for node, here in paths.items()}
        answers = self._on_nodes(gc_driver.delete, orders) if orders else {}
        outcomes = {each: answers.get(each.node, {}).get(_on_node(each), False) for each in garbage}
        deleted = [each for each in garbage if outcomes[each] is True]
        unfinished = {each.app_id for each in garbage if outcomes[each] is not True}
        for app_id in {each.app_id for each in deleted if each.app_id} - unfinished:
            self._dashboard.forget(app_id)  # Every poll lists all the jobs that Ray remembers.
        return deleted, [OSError(outcome) for outcome in outcomes.values() if isinstance(outcome, str)]

    def _on_nodes(self, function: Callable[..., object], arguments: Mapping[str, list[Any]]) -> dict[str, Any]:
        """Run a function of ``on_node_gc`` on the nodes that have arguments, and return their answers by node id."""
        dashboard, job_id = self._dashboard, f"{JOB_PREFIX}{uuid4().hex}"
        code, order = package_named(runtime().digest), package_named(job_id)
        if not dashboard.hold(code):
            dashboard.upload(code, runtime().data, "gc's job")
        dashboard.upload(order, json.dumps([function.__name__, arguments]).encode(), "gc's job")
        command = driver_command(self._ray_python, gc_driver.__name__, order)
        dashboard.submit({"submission_id": job_id, "entrypoint": command, "runtime_env": {"py_modules": [code]}})
        deadline = time.monotonic() + _LONGEST_SWEEP
        while (job := dashboard.jobs([job_id]).get(job_id)) and not job.ended:
            if time.monotonic() > deadline:
                dashboard.stop(job_id)
                raise ClusterUnreachable(f"Ray's nodes did not go through their disks in {_LONGEST_SWEEP} s")
            time.sleep(0.5)
        log = dashboard.file(job.node, f"job-driver-{job_id}.log") if job and job.node else None
        with suppress(ValueError):
            return dict(json.loads((log or b"").partition(ANSWER.encode())[2].partition(b"\n")[0]))
        why = job.message.strip().rpartition("\n")[2] if job else "Ray has forgotten it"
        raise ClusterUnreachable(f"the job that visits Ray's nodes failed: {why}")


def choose(
    stocks: Mapping[str, Stock], manifests: Mapping[str, Manifest], ended: set[str], age: float, *, checkpoints: bool
) -> list[RayGarbage]:
    """Pick the garbage from the nodes' stocks, given the jobs that have ended and that no task needs."""
    found: dict[str, tuple[str, Entry]] = {}
    protected, keepers = set(), set()
    for node, stock in stocks.items():
        named = defaultdict(set)
        for app_id, manifest in manifests.items():
            folder = manifest["checkpoint_dir"] or ""
            if folder in stock["real_paths"] and not _is_default(folder):
                named[PurePosixPath(stock["real_paths"][folder])].add(app_id)
        holding: dict[PurePosixPath, set[str]] = defaultdict(set)
        for real, app_ids in named.items():
            for parent in real.parents:
                holding[parent] |= app_ids
        for entry in stock["entries"]:
            found.setdefault(entry["stamp"], (node, entry))
            path = PurePosixPath(entry["path"])
            # A job's manifest is the only note that a folder among ours was named by a user, so such a job stays too.
            if namers := holding.get(path, set()).union(*(named.get(each, ()) for each in (path, *path.parents))):
                protected.add(entry["stamp"])
                keepers |= namers

    def is_unused(entry: Entry) -> bool:
        return entry["idle"] >= age and entry["stamp"] not in protected

    of_jobs = [entry for _, entry in found.values() if not entry["in_task"]]
    going = ended - keepers - {entry["owner"] for entry in of_jobs if not is_unused(entry)}
    used = [_task_folders(manifest) for app_id, manifest in manifests.items() if app_id not in going]
    # A job that we do not know, such as another scheduler's on the same root, may use any task's folder.
    strangers = {entry["owner"] for entry in of_jobs if "/jobs/" in entry["path"]} - manifests.keys()
    in_use = {posixpath.basename(task) for tasks in used for task in tasks}

    def kind_of(entry: Entry) -> str | None:
        if not entry["in_task"]:
            return "job" if entry["owner"] in going else None
        if strangers or not all(used) or entry["owner"] in in_use or not is_unused(entry):
            return None
        name = posixpath.basename(entry["path"])
        kind = next((kind for kind, pattern in _IN_TASK.items() if re.fullmatch(pattern, name)), None)
        return kind if is_ours(entry["owner"]) and (checkpoints or kind != "checkpoints") else None

    return [
        RayGarbage(
            kind,
            f"{stocks[node]['host']}:{entry['path']}",
            entry["size"],
            entry["idle"],
            node,
            None if entry["in_task"] else entry["owner"],
        )
        for node, entry in found.values()
        if (kind := kind_of(entry))
    ]


def _task_folders(manifest: Manifest) -> list[str]:
    """Return the folder of the job's task. The list is empty if that is not known, so that it may be any."""
    default = manifest["checkpoint_dir"] or ""
    return manifest["uses"] or ([posixpath.dirname(default)] if _is_default(default) else [])


def _is_default(checkpoint_dir: str) -> bool:
    return re.fullmatch(r".*/tasks/[^/]+-tx[0-9a-f]+/checkpoints", checkpoint_dir) is not None


def _on_node(garbage: RayGarbage) -> str:
    return garbage.path.partition(":")[2]
