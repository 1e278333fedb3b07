"""Reading jobs' shelves (see ``on_node_shelf``): one listing tells what changed, and only that is fetched."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from airflow_torchx.backends import sharing
from airflow_torchx.backends.client import LogChunk, LogRange
from airflow_torchx.backends.ray.dashboard import Dashboard
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.runtime import record
from airflow_torchx.runtime.ray.job_files import MARKS, PAGE, STATE, State, job_file, stream_name
from airflow_torchx.runtime.record import Manifest, replica_name

T = TypeVar("T")
R = TypeVar("R")

MISSING = "The rest of the job's output is missing: it went down with the Ray node that held it"

_AT_ONCE = 8
#: Seconds for which a look at a shelf serves the read that follows it.
_FRESH = 0.5


@dataclass
class Copy:
    """What we know of one job's shelf."""

    manifest: Manifest
    node: str | None = None
    #: Ray said that the driver has ended.
    ended: bool = False
    state: State | None = None
    revision: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    #: When the shelf was last read, and when the job was last asked about.
    looked: float = 0.0
    asked: float = field(default_factory=time.monotonic)
    #: The state is to be fetched, whatever the marks say.
    outdated: bool = False
    #: It was read after the driver ended, and will never change.
    final: bool = False
    #: It went down with its node, or with Ray's memory of the job.
    gone: bool = False
    fault: str | None = None
    parcel_erased: bool = False

    def __post_init__(self) -> None:
        self.app_id = self.manifest["app_id"]
        replicas = self.manifest["replicas"]
        self.numbers = {replica_name(each["role"], each["replica"]): number for number, each in enumerate(replicas)}

    def grow(self, sizes: Iterable[tuple[str, int]]) -> None:
        self.sizes.update({name: size for name, size in sizes if size > self.sizes.get(name, 0)})


def refresh(dashboard: Dashboard, copies: Iterable[Copy], *, unless_fresh: bool = False) -> None:
    by_node = defaultdict(list)
    for copy in copies:
        fresh = unless_fresh and not copy.outdated and time.monotonic() < copy.looked + _FRESH
        if copy.node and not (copy.final or copy.gone or fresh):
            by_node[copy.node].append(copy)
    for node, here in by_node.items():
        try:
            _refresh_node(dashboard, node, here)
        except ClusterUnreachable as problem:
            alive = dashboard.is_alive(node)
            for copy in here:
                copy.gone, copy.fault = not alive, str(problem) if alive else None


def missing(part: LogRange) -> LogChunk:
    """Stand in for a log that is gone. One who has read a part of it learns of that from the job's events."""
    notice = f"[{MISSING}]\n".encode() if not part.offset and part.stream != "metrics" else b""
    return LogChunk(part.offset, notice, part.offset + len(notice))


def read(dashboard: Dashboard, copy: Copy, part: LogRange) -> LogChunk:
    if copy.gone:
        return missing(part)
    if not copy.node or part.replica not in copy.numbers:
        return LogChunk(part.offset, b"", 0)
    name = stream_name(copy.numbers[part.replica], part.stream)
    size = copy.sizes.get(name, 0)
    start = max(part.offset, size - part.limit) if part.newest else part.offset
    data = b""
    while (offset := start + len(data)) < min(size, start + part.limit):
        path, into_page = job_file(copy.app_id, name), offset % PAGE
        # Only an offset at which a reader has stood can have a file of its own.
        more = dashboard.file(copy.node, f"{path}.{offset}") if into_page and (data or start == part.offset) else None
        more = more or (dashboard.file(copy.node, f"{path}.{offset - into_page}") or b"")[into_page:]
        if not more:  # The log folder was cleaned out.
            break
        data += more
    return LogChunk(start, data[: part.limit], max(size, start + len(data)) if data else size)


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, items))


def _refresh_node(dashboard: Dashboard, node: str, copies: list[Copy]) -> None:
    running = [copy for copy in copies if not copy.ended]
    whose = running[0].app_id if len(running) == 1 and not sharing.is_on() else "*"
    marks: dict[str, dict[str, int]] = defaultdict(dict)
    for name in dashboard.names(node, f"{MARKS}/{whose}@*@*") if running else ():
        app_id, what, number = name.rpartition("/")[2].split("@")
        marks[app_id][what] = max(int(number), marks[app_id].get(what, 0))  # A new mark is made before the old goes.
    revisions = {copy.app_id: max(copy.revision, marks[copy.app_id].pop(STATE, 0)) for copy in copies}
    changed = [copy for copy in copies if copy.ended or copy.outdated or revisions[copy.app_id] > copy.revision]
    for copy in copies:
        copy.fault, copy.outdated = None, False
    in_parallel(lambda copy: _fetch_state(dashboard, copy), changed)
    for copy in copies:
        copy.grow((stream_name(int(replica), "combined"), size) for replica, size in marks[copy.app_id].items())
        if not copy.fault:
            copy.revision, copy.final, copy.looked = revisions[copy.app_id], copy.ended, time.monotonic()


def _fetch_state(dashboard: Dashboard, copy: Copy) -> None:
    data = dashboard.file(copy.node or "", job_file(copy.app_id, "state.json"))
    try:
        copy.state = record.decode(data) if data else copy.state
    except ValueError as error:
        copy.fault = f"the job's record cannot be read: {error}"
    copy.grow(copy.state["sizes"].items() if copy.state else ())
