"""The last lines of each replica, within what XCom should hold."""

from __future__ import annotations

from itertools import accumulate

from airflow_torchx.backends.client import ClusterClient, LogRange
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.handle import Handle
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import replica_name
from airflow_torchx.runtime.text import readable

BUDGET = 64 * 1024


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
    sizes = [size for size in accumulate(len(name.encode()) for name in names) if size <= BUDGET // 4]
    names, budget = names[: len(sizes)], BUDGET - sizes[-1]
    if names[0] != culprit or len(names) == 1:
        return dict.fromkeys(names, budget // len(names))
    return {names[0]: BUDGET // 2, **dict.fromkeys(names[1:], (budget - BUDGET // 2) // (len(names) - 1))}


def _last_lines(data: bytes, lines: int, share: int, *, cut: bool) -> str:
    found = readable(data).removesuffix("\n").split("\n")
    whole = found[1:] if cut and len(found) > 1 else found
    # A byte that is not UTF-8 takes three once it is replaced.
    return "\n".join(whole[-lines:]).encode()[-share:].decode(errors="ignore")
