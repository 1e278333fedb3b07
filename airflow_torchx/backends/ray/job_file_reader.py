"""Reads the files that drivers publish (see ``runtime/ray/job_files.py``), and fetches only what has changed."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from airflow_torchx.backends import poll_cache
from airflow_torchx.backends.cluster_client import LogChunk, LogRange
from airflow_torchx.backends.ray.dashboard import Dashboard
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.runtime import record
from airflow_torchx.runtime.ray.job_files import ITEM_FILES, MARKERS, PAGE, STATE, State, job_file, stream_name
from airflow_torchx.runtime.record import Manifest, replica_name

T = TypeVar("T")
R = TypeVar("R")

MISSING = "The rest of the job's output is missing: it went down with the Ray node that held it"

_THREADS = 8
#: Seconds after a refresh in which a log read needs no other.
_FRESH_SECONDS = 0.5


@dataclass
class CachedJob:
    """One job's published state and log sizes, as they were last read."""

    manifest: Manifest
    node: str | None = None
    #: Ray reported that the driver has ended.
    ended: bool = False
    state: State | None = None
    revision: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    #: When the files were last read, and when the job's status was last asked for.
    read_at: float = 0.0
    asked_at: float = field(default_factory=time.monotonic)
    #: The next refresh fetches the state, even if no marker has changed.
    outdated: bool = False
    #: The files were read after the driver ended, so they cannot change again.
    final: bool = False
    #: The files are lost: their node is dead, or Ray no longer lists the job.
    gone: bool = False
    fault: str | None = None
    config_erased: bool = False

    def __post_init__(self) -> None:
        self.app_id = self.manifest["app_id"]
        replicas = self.manifest["replicas"]
        self.numbers = {replica_name(each["role"], each["replica"]): number for number, each in enumerate(replicas)}

    def update_sizes(self, sizes: Iterable[tuple[str, int]]) -> None:
        self.sizes.update({name: size for name, size in sizes if size > self.sizes.get(name, 0)})


def refresh(dashboard: Dashboard, jobs: Iterable[CachedJob], *, unless_fresh: bool = False) -> None:
    """Update the jobs with one listing for each node, and one request for each state that has changed."""
    by_node = defaultdict(list)
    for job in jobs:
        fresh = unless_fresh and not job.outdated and time.monotonic() < job.read_at + _FRESH_SECONDS
        if job.node and not (job.final or job.gone or fresh):
            by_node[job.node].append(job)
    for node, on_node in by_node.items():
        try:
            _refresh_node(dashboard, node, on_node)
        except ClusterUnreachable as problem:
            alive = dashboard.is_alive(node)
            for job in on_node:
                job.gone, job.fault = not alive, str(problem) if alive else None


def missing(part: LogRange) -> LogChunk:
    """Return a notice in place of a lost log. A reader that is past the start gets it from the job's events."""
    notice = f"[{MISSING}]\n".encode() if not part.offset and part.stream in record.LOGS else b""
    return LogChunk(part.offset, notice, part.offset + len(notice))


def read(dashboard: Dashboard, job: CachedJob, part: LogRange) -> LogChunk:
    if job.gone:
        return missing(part)
    if not job.node or (part.replica not in job.numbers and part.replica != record.ITEMS):
        return LogChunk(part.offset, b"", 0)
    if part.replica != record.ITEMS:
        name = stream_name(job.numbers[part.replica], part.stream)
    elif (name := f"{record.ITEMS}/{part.stream}") not in job.sizes:  # One item's file is not split into pages.
        data = dashboard.file(job.node, job_file(job.app_id, f"{ITEM_FILES}/{part.stream}")) or b""
        start = _start(part, len(data))
        return LogChunk(start, data[start : start + part.limit], len(data))
    size = job.sizes.get(name, 0)
    start = _start(part, size)
    data = b""
    while (offset := start + len(data)) < min(size, start + part.limit):
        path, into_page = job_file(job.app_id, name), offset % PAGE
        # Only an offset at which an earlier read ended can have a file of its own.
        more = dashboard.file(job.node, f"{path}.{offset}") if into_page and (data or start == part.offset) else None
        more = more or (dashboard.file(job.node, f"{path}.{offset - into_page}") or b"")[into_page:]
        if not more:  # The log folder was cleaned out.
            break
        data += more
    return LogChunk(start, data[: part.limit], max(size, start + len(data)) if data else size)


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))


def _start(part: LogRange, size: int) -> int:
    return max(part.offset, size - part.limit) if part.newest else part.offset


def _refresh_node(dashboard: Dashboard, node: str, jobs: list[CachedJob]) -> None:
    running = [job for job in jobs if not job.ended]
    app_pattern = running[0].app_id if len(running) == 1 and not poll_cache.is_on() else "*"
    markers: dict[str, dict[str, int]] = defaultdict(dict)
    for name in dashboard.names(node, f"{MARKERS}/{app_pattern}@*@*") if running else ():
        app_id, what, number = name.rpartition("/")[2].split("@")
        markers[app_id][what] = max(int(number), markers[app_id].get(what, 0))  # Old and new may both be listed.
    revisions = {job.app_id: max(job.revision, markers[job.app_id].pop(STATE, 0)) for job in jobs}
    changed = [job for job in jobs if job.ended or job.outdated or revisions[job.app_id] > job.revision]
    for job in jobs:
        job.fault, job.outdated = None, False
    in_parallel(lambda job: _fetch_state(dashboard, job), changed)
    for job in jobs:
        job.update_sizes((stream_name(int(replica), "combined"), size) for replica, size in markers[job.app_id].items())
        if not job.fault:
            job.revision, job.final, job.read_at = revisions[job.app_id], job.ended, time.monotonic()


def _fetch_state(dashboard: Dashboard, job: CachedJob) -> None:
    data = dashboard.file(job.node or "", job_file(job.app_id, "state.json"))
    try:
        job.state = record.decode(data) if data else job.state
    except ValueError as error:
        job.fault = f"the job's record cannot be read: {error}"
    job.update_sizes(job.state["sizes"].items() if job.state else ())
