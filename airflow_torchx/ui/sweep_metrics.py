"""Reads the metrics of a sweep's members: the last values of all, and the whole curves of a few."""

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache

from airflow_torchx.backends.cluster_client import ClusterClient, LogRange
from airflow_torchx.ui.curves import Plot
from airflow_torchx.ui.logs import Stream
from airflow_torchx.ui.metrics import last_values
from airflow_torchx.ui.plots import MAX_TENSORBOARDS, READ_SECONDS, read_plots, tensorboard
from airflow_torchx.ui.sweep_table import Member

#: A larger sweep shows the last metrics of only this many members, as each has a file to read.
MAX_MEASURED = 5000
_TAIL = 16 << 10
_BATCH = 100


class _LastValues(NamedTuple):
    values: dict[str, float]
    #: Whether they can no longer change, and whether more is known to be waiting.
    final: bool
    behind: bool
    read_at: float


_known: LRUCache[Stream, _LastValues] = LRUCache(2 * MAX_MEASURED)
_lock = threading.Lock()


def add_last_metrics(client: ClusterClient, members: Sequence[Member]) -> bool:
    """Give a cluster's members their last metrics, reading the stalest first. Return whether some are yet to come."""
    files = dict([(each.metrics_file, each) for each in members if each.metrics_file][:MAX_MEASURED])
    may_have_events = {file for file in list(files)[:MAX_TENSORBOARDS] if files[file].has_own_job}
    with _lock:
        known = {file: _known[file] for file in files if file in _known}
    due = [file for file, member in files.items() if not (file in known and known[file].final and member.ended)]
    due.sort(key=lambda file: known[file].read_at if file in known else 0)
    deadline = time.monotonic() + READ_SECONDS
    while due and time.monotonic() < deadline:
        batch, due = due[:_BATCH], due[_BATCH:]
        chunks = client.read([LogRange(file.app_id, file.replica, 0, _TAIL, file.name, newest=True) for file in batch])
        for file, chunk in zip(batch, chunks, strict=True):
            ended, values, behind = files[file].ended, last_values(chunk.data), chunk.end < chunk.size
            if not chunk.size and file in may_have_events:
                if time.monotonic() >= deadline and file is not batch[0]:  # Each of these takes a round trip.
                    continue
                scalars = tensorboard(client, file.app_id).update(ended)
                values = {name: float(curve["last"]) for name, curve in scalars["curves"].items()}
                behind = scalars["behind"]
            known[file] = _LastValues(values, ended and not behind, behind, time.monotonic())
    with _lock:
        _known.update(known)
    for file, last in known.items():
        files[file].metrics = last.values
    return len(known) < len(files) or any(last.behind for last in known.values())


def read_curves(client: ClusterClient, members: Sequence[Member], metric: str) -> tuple[dict[int, Plot], bool]:
    """Return the metric's curve of each of the members on this cluster, and whether more of some is yet to come."""
    files = {each.metrics_file: each for each in members if each.metrics_file and each.metrics_file.client is client}
    plots = read_plots(client, {file: member.ended for file, member in files.items()})
    for file, member in files.items():
        if member.has_own_job and not plots[file]["size"]:
            plots[file] = tensorboard(client, file.app_id).update(member.ended)
    curves = {files[file].index: each["curves"][metric] for file, each in plots.items() if metric in each["curves"]}
    return curves, any(each["behind"] for each in plots.values())
