"""Keeps the plots of files on a cluster up to date. All pages share them, and a cluster is read in batches."""

import threading
import time
from collections.abc import Mapping, Sequence

from cachetools import LRUCache, cached

from airflow_torchx.backends.cluster_client import ClusterClient, LogRange
from airflow_torchx.client.tensorboard import ScalarReader
from airflow_torchx.ui.curves import Curves
from airflow_torchx.ui.logs import Stream
from airflow_torchx.ui.metrics import PAGE, STEP_KEYS, MetricsReader, Plots

MAX_PLOTTED = 8
#: Seconds for which one request reads. A page asks again for what is still behind.
READ_SECONDS = 0.6
#: For how many jobs at a time TensorBoard's scalars are kept.
MAX_TENSORBOARDS = 128


def replica_plots(
    client: ClusterClient, app_id: str, replicas: Sequence[str], stream: str, chosen: str, ended: bool
) -> tuple[dict[str, Plots], int]:
    """Return the plots of the first few replicas that write a stream, among them ``chosen``, and how many write it."""
    chunks = client.read([LogRange(app_id, name, 0, 0, stream) for name in replicas])
    writers = [name for name, chunk in zip(replicas, chunks, strict=True) if chunk.size]
    plotted = writers[:MAX_PLOTTED]
    if chosen in writers and chosen not in plotted:
        plotted[-1] = chosen
    read = read_plots(client, {Stream(client, app_id, name, stream): ended for name in plotted})
    plots = {file.replica: each for file, each in read.items()}
    if stream == "metrics" and replicas:
        first, scalars = replicas[0], tensorboard(client, app_id).update(ended)
        if first in plots:  # TensorBoard's scalars are the whole job's, and go with its first replica.
            plots[first]["curves"] = scalars["curves"] | plots[first]["curves"]
            plots[first]["behind"] |= scalars["behind"]
            plots[first]["truncated"] |= scalars["truncated"]
        elif scalars["curves"] or scalars["behind"]:
            return {first: scalars, **plots}, len(writers) + 1
    return plots, len(writers)


def read_plots(client: ClusterClient, ended: Mapping[Stream, bool]) -> dict[Stream, Plots]:
    """Read what is new in these files, and return their plots. ``ended`` tells of each whether its writer has."""
    deadline = time.monotonic() + READ_SECONDS
    readers = behind = {file: _reader(file) for file in ended}
    while behind:
        ranges = [LogRange(file.app_id, file.replica, each.offset, PAGE, file.name) for file, each in behind.items()]
        for (file, reader), chunk in zip(behind.items(), client.read(ranges), strict=True):
            reader.feed(chunk, ended=ended[file])
        behind = {file: reader for file, reader in behind.items() if reader.behind and time.monotonic() < deadline}
    return {file: reader.plots() for file, reader in readers.items()}


@cached(LRUCache(16 * MAX_PLOTTED), lock=threading.Lock())
def _reader(file: Stream) -> MetricsReader:
    return MetricsReader(("time",) if file.name == "usage" else STEP_KEYS)


class _TensorBoard:
    """Follows the scalars in one job's event files. It is thread-safe."""

    def __init__(self, client: ClusterClient, app_id: str) -> None:
        self._reader, self._curves, self._lock = ScalarReader(client, app_id), Curves(), threading.Lock()

    def update(self, ended: bool) -> Plots:
        with self._lock:
            columns, behind = self._reader.read(ended)
            self._curves.extend(columns)
            curves, truncated = self._curves.plots(), self._curves.truncated
        return Plots(curves=curves, skipped=0, truncated=truncated, read=0, size=0, behind=behind)


tensorboard = cached(LRUCache(MAX_TENSORBOARDS), lock=threading.Lock())(_TensorBoard)
