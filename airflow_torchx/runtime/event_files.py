"""Finds a job's TensorBoard event files, and reads their records. Airflow's side decodes them."""

from __future__ import annotations

import base64
import collections
import contextlib
import itertools
import json
import math
import os
import re
import struct
from collections.abc import Iterator
from typing import Dict, TypedDict

from airflow_torchx.runtime import atomic_files, macros, record, uncached
from airflow_torchx.runtime.plan import Plan
from airflow_torchx.runtime.record import JobFolder

#: The name holds the time at which the file was made.
_NAME = re.compile(r"events\.out\.tfevents\.(\d+)")
_SKIPPED_FOLDERS = re.compile(r"\.|(__pycache__|node_modules|site-packages)$")
#: How far the search goes below each folder. It may well be a home, or hold a data set.
_MAX_FOLDERS, _MAX_ENTRIES, _MAX_FILES = 500, 2000, 256
#: A record is its length, a checksum, the event and another checksum.
_HEADER, _FOOTER_BYTES = struct.Struct("<QI"), 4
#: A larger event is an image, a graph or the like, and stays on the cluster.
_MAX_EVENT_BYTES = 16 << 10
_PAGE = 1 << 20
_CLOCK_SKEW = 2


class Position(TypedDict):
    #: TensorBoard's name for the file's folder. It is absolute where other jobs may write too.
    run: str
    offset: int


#: How far each file has been read, by its path.
Positions = Dict[str, Position]


class Events(TypedDict):
    #: A JSON line for each event: its run, and its bytes in base64.
    data: bytes
    positions: Positions
    #: Whether more is waiting.
    behind: bool


def folders_of(plan: Plan) -> dict[str, bool]:
    """Return the folders in which to look, and for each whether other jobs may write there too."""
    own = plan["workspace"]["copy"] if plan["workspace"] else plan["private_dir"]
    start = plan["workdir"] or (None if plan["workspace"] else plan["dag_folder"]) or own
    if not plan["metrics_dir"]:
        outputs = {path: False for path in plan["outputs"].values() if path.endswith("/")}
        return {plan["checkpoint_dir"]: False, start: not start.startswith(own), own: False, **outputs}
    paths = {f"outputs.{name}": path for name, path in plan["outputs"].items()}
    chosen = macros.expand(macros.escape(plan["metrics_dir"]), {"checkpoint_dir": plan["checkpoint_dir"], **paths})
    # The worker calls this too, so a ~ is left for the cluster to expand.
    return {chosen if chosen.startswith("~") else os.path.join(base, chosen): False for base in (start, own)}


def find(folders: dict[str, bool], since: float, until: float = math.inf) -> Positions:
    """Return the start of each event file that was made between these times, oldest first."""
    found = []
    for folder, is_shared in folders.items():
        top = os.path.normpath(os.path.expanduser(folder))
        for path, made in _walk(top):
            if since - _CLOCK_SKEW <= made <= until + _CLOCK_SKEW:
                parent = os.path.dirname(path)
                found.append((made, is_shared, path, parent if is_shared else os.path.relpath(parent, top)))
    positions: Positions = {}
    for _, _, path, run in sorted(found):  # Where the folders overlap, a file is found twice.
        positions.setdefault(path, Position(run=run, offset=0))
    return dict(itertools.islice(positions.items(), _MAX_FILES))


def read(positions: Positions) -> Events:
    """Read on from the positions, for about a megabyte."""
    data, after = bytearray(), {}
    for path, position in positions.items():
        offset = position["offset"]
        with contextlib.suppress(OSError):  # Trainers delete old folders.
            for event, end in _records(path, offset) if len(data) < _PAGE else ():
                offset = end
                if event:
                    data += json.dumps([position["run"], base64.b64encode(event).decode()]).encode() + b"\n"
                if len(data) >= _PAGE:
                    break
        after[path] = Position(run=position["run"], offset=offset)
    return Events(data=bytes(data), positions=after, behind=len(data) >= _PAGE)


def read_job(path: str, positions: Positions, search: bool, ended: bool) -> Events:
    """Read a job's new events from a shared disk. With ``search``, first look for files that it has made since."""
    folder = JobFolder(path)
    if not search:
        return read(positions)
    manifest, status = atomic_files.read(folder.manifest), atomic_files.read(folder.record)
    if manifest and status and (events := record.decode(status)["events"]):
        until = os.path.getmtime(folder.record) if ended else math.inf
        positions = {**find(record.decode(manifest).get("metrics_dirs", {}), events[0]["time"], until), **positions}
    return read(positions)


def _walk(top: str) -> Iterator[tuple[str, int]]:
    """Yield each event file with its time, nearest folders first. No link is followed."""
    waiting = collections.deque([top])
    for _ in range(_MAX_FOLDERS):
        if not waiting:
            return
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in itertools.islice(entries, _MAX_ENTRIES):
                if (name := _NAME.match(entry.name)) and entry.is_file(follow_symlinks=False):
                    yield entry.path, int(name[1])
                elif entry.is_dir(follow_symlinks=False) and not _SKIPPED_FOLDERS.match(entry.name):
                    waiting.append(entry.path)


def _records(path: str, offset: int) -> Iterator[tuple[bytes, int]]:
    """Yield each whole record's event, which is empty if it is too large, and the offset after the record."""
    with open(uncached.open_current(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while offset + _HEADER.size <= size:
            file.seek(offset)
            length, _ = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
            offset += _HEADER.size + length + _FOOTER_BYTES
            if not length or offset > size:  # The rest is still being written.
                return
            yield file.read(length) if length <= _MAX_EVENT_BYTES else b"", offset
