"""Jobs that others submitted. Each shows as one replica, ``driver/0``, whose log is the one that Ray keeps."""

import threading

from airflow_torchx.backends.cluster_client import LogChunk, LogRange
from airflow_torchx.backends.planning import new_manifest
from airflow_torchx.backends.ray.dashboard import Dashboard, RayJob
from airflow_torchx.runtime.record import LOGS, Manifest, ReplicaRecord

#: The number of bytes already read that are searched for in the newly fetched lines.
_ANCHOR = 512
_FEWEST_LINES = 32


def manifest_of(job: RayJob, state: str) -> Manifest:
    driver = ReplicaRecord(role="driver", replica=0, host=None, state=state, exit_code=job.exit_code)
    return {**new_manifest(job.id, "ray", job.id, labels={}, counts={}), "created": 0, "replicas": [driver]}


class DriverLog:
    """Follows a driver's log. Ray sends a file's last lines with no offset, so they are matched to what was read."""

    def __init__(self, dashboard: Dashboard, node: str, job_id: str) -> None:
        self.node = node
        self._dashboard, self._name = dashboard, f"job-driver-{job_id}.log"
        self._lock = threading.Lock()
        #: The log from offset ``_start`` on: the anchor, and all that was fetched but not yet read.
        self._start, self._buffer = 0, b""

    def read(self, part: LogRange) -> LogChunk:
        if part.stream not in LOGS:
            return LogChunk(part.offset, b"", 0)
        with self._lock:
            if part.offset < self._start or not self._buffer:
                self._start, self._buffer = 0, self._fetch(-1)
            elif part.newest or part.offset + part.limit > self._start + len(self._buffer):
                self._extend()
            size = self._start + len(self._buffer)
            start = max(part.offset, size - part.limit) if part.newest else part.offset
            chunk = LogChunk(start, self._buffer[start - self._start :][: part.limit], size)
            consumed = max(0, min(chunk.end, size) - _ANCHOR - self._start)
            self._start, self._buffer = self._start + consumed, self._buffer[consumed:]
            return chunk

    def _extend(self) -> None:
        anchor = self._buffer[-_ANCHOR:]
        lines = anchor.count(b"\n") + _FEWEST_LINES
        while True:
            window = self._fetch(lines)
            if window.count(b"\n") < lines - 1:  # That is the whole file.
                self._buffer = window[self._start :]
                return
            found = window.find(anchor)
            if found >= 0 and found == window.rfind(anchor):
                self._buffer += window[found + len(anchor) :]
                return
            lines *= 4

    def _fetch(self, lines: int) -> bytes:
        return self._dashboard.file(self.node, self._name, lines) or b""
