"""Reads replicas' logs: the new lines for the task log, and the last lines for XCom."""

from collections.abc import Sequence
from itertools import accumulate

from airflow_torchx.backends.cluster_client import ClusterClient, LogChunk, LogRange
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.handle import Handle
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import replica_name
from airflow_torchx.runtime.text import last_redraw, readable

#: Bytes that one poll may show of a job, the least share of each replica in that, and characters of one line.
_JOB_BUDGET, _REPLICA_BUDGET, _LONGEST_LINE = 1 << 20, 16 << 10, 16_000
_XCOM_BUDGET = 64 << 10


class LogReader:
    """Gives each line of a job's logs once and in order, and skips ahead if there are too many."""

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


def tails(client: ClusterClient, status: JobStatus, lines: int) -> dict[str, str]:
    """Return ``{"role/0": text}``. The replica that caused the failure comes first, and has half of the budget."""
    if not status.replicas or not lines:
        return {}
    shares = _shares(status)
    app_id = Handle.parse(status.handle).app_id
    try:
        chunks = client.read([LogRange(app_id, name, 0, share, newest=True) for name, share in shares.items()])
    except ClusterUnreachable as problem:  # The outcome is known, and worth more than its logs.
        return {next(iter(shares)): f"[the logs could not be read: {problem}]"}
    return {
        name: _last_lines(chunk.data, lines, share, cut=chunk.start > 0)
        for (name, share), chunk in zip(shares.items(), chunks, strict=True)
    }


def _shares(status: JobStatus) -> dict[str, int]:
    """Return each replica's share of the budget. Names may take a quarter of it; further replicas are left out."""
    names = [replica_name(each["role"], each["replica"]) for each in status.replicas]
    error = status.error
    culprit = replica_name(error["role"], error["replica"] or 0) if error and error["role"] else None
    names.sort(key=lambda name: name != culprit)
    sizes = [size for size in accumulate(len(name.encode()) for name in names) if size <= _XCOM_BUDGET // 4]
    names, budget = names[: len(sizes)], _XCOM_BUDGET - sizes[-1]
    if names[0] != culprit or len(names) == 1:
        return dict.fromkeys(names, budget // len(names))
    half = _XCOM_BUDGET // 2
    return {names[0]: half, **dict.fromkeys(names[1:], (budget - half) // (len(names) - 1))}


def _last_lines(data: bytes, lines: int, share: int, *, cut: bool) -> str:
    found = readable(data).removesuffix("\n").split("\n")
    whole = found[1:] if cut and len(found) > 1 else found
    # A byte that is not UTF-8 takes three once it is replaced.
    return "\n".join(whole[-lines:]).encode()[-share:].decode(errors="ignore")
