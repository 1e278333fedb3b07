"""Turns a job's logs into lines for the task log: each once and in order, skipping ahead if there are too many."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_torchx.backends.client import LogChunk, LogRange
from airflow_torchx.runtime.text import last_redraw

#: Bytes that one poll may show of a job, the least share of each replica in that, and characters of one line.
_JOB_BUDGET, _REPLICA_BUDGET, _LONGEST_LINE = 1 << 20, 16 << 10, 16_000


class LogReader:
    def __init__(self, app_id: str, offsets: dict[str, int]) -> None:
        self._app_id = app_id
        #: Up to where each replica's log has been shown.
        self.offsets = offsets
        self._unfinished: dict[str, bytes] = {}

    def log_ranges(self, replicas: Sequence[str]) -> list[LogRange]:
        limit = max(_JOB_BUDGET // max(len(replicas), 1), _REPLICA_BUDGET)
        return [LogRange(self._app_id, name, self._read_to(name), limit, newest=True) for name in replicas]

    def new_lines(self, replica: str, chunk: LogChunk, *, last: bool) -> list[str]:
        """Return the new lines, each marked with its replica. An unfinished one waits, unless it is the ``last``."""
        lines, skipped = [], chunk.start - self._read_to(replica)
        data = self._unfinished.pop(replica, b"")
        if skipped > 0:
            torn, newline, rest = chunk.data.partition(b"\n")
            skipped += len(data) + (len(torn) + 1 if newline else 0)
            lines.append(f"... {skipped:,} bytes left out here; the job's own log file has them all")
            data = rest if newline else torn
        else:
            data += chunk.data
        *whole, unfinished = data.split(b"\n")
        # A progress bar never ends its line. Show it as it stands.
        if unfinished and (last or b"\r" in unfinished[:-1] or len(unfinished) > _LONGEST_LINE):
            whole.append(unfinished)
        elif unfinished:
            self._unfinished[replica] = unfinished
        self.offsets[replica] = chunk.end - len(self._unfinished.get(replica, b""))
        return [f"[{replica}] {line}" for line in (*lines, *map(_printable, whole))]

    def _read_to(self, replica: str) -> int:
        return self.offsets.get(replica, 0) + len(self._unfinished.get(replica, b""))


def _printable(line: bytes) -> str:
    text = last_redraw(line)
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]} ... [line cut]"
