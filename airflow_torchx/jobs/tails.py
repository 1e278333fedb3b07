"""The last lines of each replica, within what XCom should hold."""

from __future__ import annotations

from airflow_torchx.core.handle import Handle
from airflow_torchx.core.status import JobStatus
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.node.record import replica_name
from airflow_torchx.node.text import readable
from airflow_torchx.schedulers.backend import Backend, Slice

BUDGET = 64 * 1024


def tails(backend: Backend, status: JobStatus, lines: int) -> dict[str, str]:
    """Return ``{"role/0": text}``. The culprit comes first, and has half of the budget."""
    names = [replica_name(each["role"], each["replica"]) for each in status.replicas]
    if not names or not lines:
        return {}
    budget = BUDGET - sum(len(name.encode()) for name in names)
    shares = dict.fromkeys(names, max(budget, 0) // len(names))
    error = status.error
    culprit = replica_name(error["role"], error["replica"] or 0) if error and error["role"] else None
    if culprit and culprit in shares and len(names) > 1:
        shares = {culprit: BUDGET // 2}
        shares.update({name: max(budget - BUDGET // 2, 0) // (len(names) - 1) for name in names if name != culprit})
    app_id = Handle.parse(status.handle).app_id
    try:
        chunks = backend.read([Slice(app_id, name, 0, share, newest=True) for name, share in shares.items()])
    except ClusterUnreachable as problem:  # The outcome is known, and worth more than its logs.
        return {next(iter(shares)): f"[the logs could not be read: {problem}]"}
    return {
        name: _last_lines(chunk.data, lines, share, cut=chunk.start > 0)
        for (name, share), chunk in zip(shares.items(), chunks, strict=True)
    }


def _last_lines(data: bytes, lines: int, share: int, *, cut: bool) -> str:
    found = readable(data).removesuffix("\n").split("\n")
    whole = found[1:] if cut and len(found) > 1 else found
    # A byte that is not UTF-8 takes three once it is replaced.
    return "\n".join(whole[-lines:]).encode()[-share:].decode(errors="ignore")
