"""Files travel in batches of a fixed size, so that memory is bounded and round trips depend on bytes alone."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeVar

from airflow_torchx.models import limits

T = TypeVar("T")

log = logging.getLogger(__name__)

#: What each file counts for besides its bytes, so that a batch of empty files is finite too.
_BYTES_PER_FILE = 1024
_SECONDS_BETWEEN_REPORTS = 15.0


class Piece(NamedTuple):
    name: str
    offset: int
    length: int
    is_last: bool

    @property
    def is_whole_file(self) -> bool:
        return self.is_last and not self.offset


def batches(sizes: Mapping[str, int], limit: int) -> Iterator[list[Piece]]:
    """Split large files and join small ones, in order, into batches of at most ``limit`` bytes."""
    batch: list[Piece] = []
    used = 0
    for name, size in sizes.items():
        for offset in range(0, size or 1, limit):
            length = min(limit, size - offset)
            if batch and used + length > limit:
                yield batch
                batch, used = [], 0
            batch.append(Piece(name, offset, length, offset + length == size))
            used += length + _BYTES_PER_FILE
    if batch:
        yield batch


def read_ahead(
    read: Callable[[list[Piece]], T], wanted: Iterable[list[Piece]], *, threads: int
) -> Iterator[tuple[list[Piece], Future[T]]]:
    """Yield each batch in order with the future of its data, while the next ones are being read."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="torchx-copy")
    try:
        started = ((batch, pool.submit(read, batch)) for batch in wanted)
        queue = deque(islice(started, threads))
        while queue:
            queue.extend(islice(started, 1))
            yield queue.popleft()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # A task that is killed cannot wait for a slow link.


def count_and_size(sizes: Mapping[str, int]) -> str:
    return f"{len(sizes):,} file{'s' * (len(sizes) != 1)}, {limits.size_text(sum(sizes.values()))}"


class Progress:
    """Logs how far a copy has come."""

    def __init__(self, what: str, sizes: Mapping[str, int]) -> None:
        self._what, self._total, self._done = what, sum(sizes.values()), 0
        self._began = self._reported = time.monotonic()

    def add(self, batch: list[Piece]) -> None:
        self._done += sum(piece.length for piece in batch)
        if (now := time.monotonic()) - self._reported >= _SECONDS_BETWEEN_REPORTS:
            self._reported = now
            rate = int(self._done / (now - self._began))
            log.info("%s: %s of %s, at %s/s", self._what, *map(limits.size_text, (self._done, self._total, rate)))

    def finish(self) -> None:
        log.info("%s: copied in %.1f s", self._what, time.monotonic() - self._began)
