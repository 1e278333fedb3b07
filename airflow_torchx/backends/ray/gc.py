"""``gc`` on Ray: decides what to delete from the nodes' disks. Anything in doubt is kept."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from airflow_torchx.backends.ray.node_calls import NodeCalls
from airflow_torchx.backends.ray.request import MANIFEST, home_relative, manifest_in
from airflow_torchx.runtime.job_root import BUILT_KINDS, JobRoot, shared_kind
from airflow_torchx.runtime.ray import gc_driver
from airflow_torchx.runtime.ray.gc_driver import Entry, NodeInventory
from airflow_torchx.runtime.record import Manifest


class RayGarbage(NamedTuple):
    kind: str
    host: str
    node: str
    local_path: str
    size: int
    idle: float
    #: The job whose folder or logs these are.
    app_id: str | None

    @property
    def path(self) -> str:
        return f"{self.host}:{self.local_path}"


class Collector:
    """Finds and deletes unused files. Ray's API can do neither, so each step runs a short job on all nodes."""

    def __init__(self, calls: NodeCalls, roots: Sequence[str]) -> None:
        self._calls, self._dashboard, self._roots = calls, calls.dashboard, roots

    def find(
        self, age: float, *, checkpoints: bool, needed: Callable[[list[Manifest]], Collection[str]]
    ) -> list[RayGarbage]:
        """Return what ``DiskCollector.find`` would on each node, and the logs of those jobs too."""
        self._calls.forget_old()
        before = self._dashboard.jobs().values()
        listed = [manifest_in(job.metadata) for job in before if MANIFEST in job.metadata]
        roots = {JobRoot.of(task).path for each in listed for task in _used_folders(each)}
        roots.update(map(home_relative, self._roots))
        folders = list({each["checkpoint_dir"] for each in listed})
        nodes: dict[str, NodeInventory] = self._calls.run(
            gc_driver.take_node_inventory, {"*": [sorted(roots), folders]}
        )

        jobs = {job.id: job for job in self._dashboard.jobs().values() if MANIFEST in job.metadata}
        manifests = {each["app_id"]: each for inventory in nodes.values() for each in inventory["manifests"]}
        manifests |= {job.id: manifest_in(job.metadata) for job in jobs.values()}
        # A job that Ray does not list needs an ended record: it may belong to another cluster on the same root.
        ended = {app_id for inventory in nodes.values() for app_id in inventory["ended"] if app_id not in jobs}
        ended |= {job.id for job in jobs.values() if job.ended}
        ended -= set(needed(list(manifests.values())))
        return choose(nodes, manifests, ended, age, checkpoints=checkpoints)

    def delete(self, garbage: Sequence[RayGarbage], age: float) -> tuple[list[RayGarbage], list[OSError]]:
        """Delete the garbage that is still unused. Return what was deleted, and the errors for the rest."""
        paths = defaultdict(list)
        for each in garbage:
            paths[each.node].append(each.local_path)
        arguments = {node: [here, age] for node, here in paths.items()}
        results = self._calls.run(gc_driver.delete, arguments) if arguments else {}
        outcomes = {each: results.get(each.node, {}).get(each.local_path, False) for each in garbage}
        deleted = [each for each in garbage if outcomes[each] is True]
        unfinished = {each.app_id for each in garbage if outcomes[each] is not True}
        for app_id in {each.app_id for each in deleted if each.app_id} - unfinished:
            self._dashboard.delete(app_id)  # Every poll lists all the jobs that Ray remembers.
        return deleted, [OSError(outcome) for outcome in outcomes.values() if isinstance(outcome, str)]


def choose(
    nodes: dict[str, NodeInventory], manifests: dict[str, Manifest], ended: set[str], age: float, *, checkpoints: bool
) -> list[RayGarbage]:
    """Return the garbage in the nodes' inventories, given the jobs that have ended and that no task needs."""
    found: dict[str, tuple[str, Entry]] = {}
    protected, kept = set(), set()
    for node, inventory in nodes.items():
        named = defaultdict(set)
        for app_id, manifest in manifests.items():
            folder = manifest["checkpoint_dir"] or ""
            if folder in inventory["real_paths"] and shared_kind(folder) != "checkpoints":
                named[PurePosixPath(inventory["real_paths"][folder])].add(app_id)
        named_below: dict[PurePosixPath, set[str]] = defaultdict(set)
        for real, app_ids in named.items():
            for parent in real.parents:
                named_below[parent] |= app_ids
        for entry in inventory["entries"]:
            found.setdefault(entry["identity"], (node, entry))
            path = PurePosixPath(entry["path"])
            # A job's manifest is the only evidence that a user named this folder, so that job is kept too.
            if users := named_below.get(path, set()).union(*(named.get(each, ()) for each in (path, *path.parents))):
                protected.add(entry["identity"])
                kept |= users

    def is_unused(entry: Entry) -> bool:
        return entry["idle"] >= age and entry["identity"] not in protected

    of_jobs = [entry for _, entry in found.values() if not entry["shared"]]
    deletable = ended - kept - {entry["owner"] for entry in of_jobs if not is_unused(entry)}
    used = [_used_folders(manifest) for app_id, manifest in manifests.items() if app_id not in deletable]
    # A job that we do not know, such as another scheduler's on the same root, may use any task's folder.
    unknown_jobs = {entry["owner"] for entry in of_jobs if "/jobs/" in entry["path"]} - manifests.keys()
    in_use = {posixpath.basename(task) for tasks in used for task in tasks}

    def kind_of(entry: Entry) -> str | None:
        if not entry["shared"]:
            return "job" if entry["owner"] in deletable else None
        if unknown_jobs or not all(used) or entry["owner"] in in_use or not is_unused(entry):
            return None
        kind = shared_kind(entry["path"])
        return (
            kind
            if kind in ("working folder", "outputs", *BUILT_KINDS) or (checkpoints and kind == "checkpoints")
            else None
        )

    garbage = []
    for node, entry in found.values():
        if kind := kind_of(entry):
            host, owner = nodes[node]["host"], None if entry["shared"] else entry["owner"]
            garbage.append(RayGarbage(kind, host, node, entry["path"], entry["size"], entry["idle"], owner))
    return garbage


def _used_folders(manifest: Manifest) -> list[str]:
    """Return the folders of the job's task and requirements. An empty list means that they may be any."""
    default = manifest["checkpoint_dir"] or ""
    return manifest["uses"] or ([posixpath.dirname(default)] if shared_kind(default) == "checkpoints" else [])
