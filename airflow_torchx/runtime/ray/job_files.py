"""Publishes a job's state and logs in Ray's log folder on the driver's node, from which the dashboard serves them.

Ray can only list names and send whole files. So empty marker files show what changed, and logs are split up::

    torchx/marks/APP@state@REVISION    the job's state changed, other than by growing logs
    torchx/marks/APP@REPLICA@SIZE      a running job's combined log has this size
    torchx/APP/state.json
    torchx/APP/REPLICA/STREAM.OFFSET   the stream's bytes from this offset on
    torchx/APP/items/NAME.OFFSET       the same for a sweep's arguments and states
    torchx/APP/item-files              a link to the folder with each item's log and metrics

There is a file for the start of each page, and one for each size that the stream had lately. A reader that has seen
all up to some size thus finds a file that holds only what is new. ``REPLICA`` is an index into the manifest's replicas.
Jobs outlive upgrades, so this layout must not change.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections import deque
from collections.abc import Iterator
from typing import TypedDict

from airflow_torchx.runtime import atomic_files, record
from airflow_torchx.runtime.record import JobFolder, Manifest, Record

MARKERS = "torchx/marks"
STATE = "state"
ITEM_FILES = "item-files"
#: No file reaches across a multiple of this.
PAGE = 256 << 10

_PUBLISH_INTERVAL = 0.5
# Most files grow for up to _SHORT_SPAN appends, and one in _SHORT_SPAN for up to _LONG_SPAN. So few files are written
# at a time, and a reader that has fallen behind needs few requests.
_SHORT_SPAN, _LONG_SPAN, _FILES_KEPT = 16, 256, 512


class State(TypedDict):
    version: int
    job_dir: str
    checkpoint_dir: str | None
    #: Why the replicas have not started.
    waiting: str
    record: Record | None
    #: By ``stream_name``.
    sizes: dict[str, int]


def job_file(app_id: str, name: str) -> str:
    return f"torchx/{app_id}/{name}"


def stream_name(replica: int, stream: str) -> str:
    return f"{replica}/{stream}"


def _news(state: State) -> dict[str, object]:
    """Return the part of the state whose change makes readers fetch it. The usage counts once a minute."""
    current = state["record"]
    minutes = [run["seconds"] // 60 for run in current["usage"]] if current else None
    return {**state, "sizes": None, "record": current and {**current, "usage": minutes}}


class PagedLog:
    """Publishes one growing log as pages, and as a file for each recent size."""

    def __init__(self, source: str, prefix: str) -> None:
        self._source, self._prefix = source, prefix
        self.size = self._appends = 0
        #: The files that still grow, by offset, and the count of appends at which each stops.
        self._growing: dict[int, float] = {}
        self._recent: deque[int] = deque()

    def catch_up(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._source, "rb", buffering=0) as source:
            end = os.fstat(source.fileno()).st_size
            while self.size < end:
                data = os.pread(source.fileno(), min(end - self.size, PAGE - self.size % PAGE), self.size)
                if not data:
                    return
                self._append(data)

    def _append(self, data: bytes) -> None:
        count = self._appends
        if self.size % PAGE == 0:
            os.makedirs(os.path.dirname(self._prefix), exist_ok=True)
            self._growing = {self.size: float("inf")}
        elif self.size not in self._growing:
            span = _SHORT_SPAN if count % _SHORT_SPAN else _LONG_SPAN
            self._growing = {start: last for start, last in self._growing.items() if last > count}
            self._growing[self.size] = count - count % span + span
            self._recent.append(self.size)
        for start in reversed(self._growing):
            # Write by position, so that a write that failed can be repeated.
            with open(os.open(f"{self._prefix}.{start}", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(self.size - start)
                file.write(data)
        self.size, self._appends = self.size + len(data), count + 1
        self.trim(_FILES_KEPT)

    def trim(self, keep: int) -> None:
        """Delete the files for all but the latest sizes. Their bytes are in the pages too."""
        while len(self._recent) > keep:
            os.unlink(f"{self._prefix}.{self._recent.popleft()}")


class JobFiles:
    def __init__(self, logs: str, folder: JobFolder, manifest: Manifest) -> None:
        self.waiting = "the driver is starting"
        #: The outcome of a job that ended before it had a leader.
        self.startup_failure: Record | None = None
        self._logs, self._folder, self._manifest = logs, folder, manifest
        self._streams = {
            stream_name(number, stream): PagedLog(
                folder.stream(record.replica_name(each["role"], each["replica"]), stream),
                self._path(stream_name(number, stream)),
            )
            for number, each in enumerate(manifest["replicas"])
            for stream in record.STREAMS
        }
        self._published: State | None = None
        self._revision = 0
        self._markers: set[str] = set()
        for path in (f"{logs}/torchx", f"{logs}/{MARKERS}", self._path("")):
            os.makedirs(path, mode=0o700, exist_ok=True)
        if manifest["items"]:
            self._add_items()

    def _add_items(self) -> None:
        from airflow_torchx.runtime.each import files

        for stream in (files.ARGUMENTS, files.STATES):
            name = f"{record.ITEMS}/{stream}"
            self._streams[name] = PagedLog(self._folder.stream(record.ITEMS, stream), self._path(name))
        with contextlib.suppress(FileExistsError):
            os.symlink(self._folder.items, self._path(ITEM_FILES))

    def put(self, name: str, data: bytes) -> None:
        atomic_files.write(self._path(name), data)

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        done = threading.Event()

        def publish_periodically() -> None:
            while not done.wait(_PUBLISH_INTERVAL):
                with contextlib.suppress(OSError):  # A full disk must not end the training.
                    self.publish()

        thread = threading.Thread(target=publish_periodically, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self.publish(last=True)

    def publish(self, *, last: bool = False) -> None:
        """Write the logs, then the state, then the markers, so that nothing refers to what is not there yet."""
        text = None if self.startup_failure else atomic_files.read(self._folder.record)
        for pages in self._streams.values():
            with contextlib.suppress(OSError):
                pages.catch_up()
                if last:  # A reader that is further behind fetches the last page, once.
                    pages.trim(_SHORT_SPAN)
        state = State(
            version=record.VERSION,
            job_dir=self._folder.path,
            checkpoint_dir=self._manifest["checkpoint_dir"],
            waiting=self.waiting,
            record=record.decode(text) if text else self.startup_failure,
            sizes={name: pages.size for name, pages in self._streams.items() if pages.size},
        )
        if last or state != self._published:
            self.put("state.json", json.dumps(state).encode())
            self._revision += last or not self._published or _news(self._published) != _news(state)
            self._published = state
        sizes = {} if last else state["sizes"]
        growing = {f"{name.partition('/')[0]}@{size}" for name, size in sizes.items() if name.endswith("/combined")}
        self._set_markers({f"{STATE}@{self._revision}", *growing})

    def _set_markers(self, markers: set[str]) -> None:
        prefix = f"{self._logs}/{MARKERS}/{self._manifest['app_id']}@"
        for marker in markers - self._markers:
            os.close(os.open(prefix + marker, os.O_WRONLY | os.O_CREAT, 0o600))
            self._markers.add(marker)
        for marker in self._markers - markers:
            self._markers.remove(marker)
            os.unlink(prefix + marker)

    def _path(self, name: str) -> str:
        return f"{self._logs}/{job_file(self._manifest['app_id'], name)}"
