"""Downsamples a metrics file of any length to curves of a bounded size. Each byte is read once."""

import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict

import msgspec

from airflow_torchx.ui.logs import Stream

MAX_BUCKETS = 512
MAX_CURVES = 48
#: The keys that give a line's x value, in order of preference. Without one, x is the line's number.
STEP_KEYS = ("step", "global_step", "iteration")
_NOT_PLOTTED = frozenset({*STEP_KEYS, "time", "timestamp"})
_MAX_NAME_LENGTH = 200
_PAGE = 256 << 10
_NUMBERS = (int, float)
_MAX_NUMBER = 1e308

# It refuses NaN, the infinities and numbers out of range, as JSON does.
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class Point(NamedTuple):
    """A point of a curve. Points sort by ``y``."""

    y: float
    #: Its index in the curve. ``x`` does not give the order, as a restart repeats steps.
    position: int
    x: float


class Plot(TypedDict):
    x: list[float]
    y: list[float]
    count: int


class Plots(TypedDict):
    curves: dict[str, Plot]
    skipped: int
    #: Whether the file names more metrics than are plotted.
    truncated: bool
    #: The bytes read so far, and whether more are waiting.
    read: int
    size: int
    behind: bool


class Curve:
    """Keeps the lowest and the highest point of each bucket, so that no spike is lost. Buckets double as needed."""

    def __init__(self) -> None:
        self._count = 0
        self._width = 1
        self._buckets: list[tuple[Point, Point]] = []
        self._ends: list[Point] = []

    def extend(self, xs: list[float], ys: list[float]) -> None:
        def point(index: int) -> Point:
            return Point(ys[index], self._count + index, xs[index])

        while self._count + len(ys) > self._width * MAX_BUCKETS:
            self._width *= 2
            self._buckets = [_merged(*self._buckets[at : at + 2]) for at in range(0, len(self._buckets), 2)]
        start = 0
        while start < len(ys):
            filled = (self._count + start) % self._width
            run = ys[start : start + self._width - filled]
            bucket = point(start + run.index(min(run))), point(start + run.index(max(run)))
            self._buckets.append(_merged(self._buckets.pop(), bucket) if filled else bucket)
            start += len(run)
        self._ends = [self._ends[0] if self._ends else point(0), point(len(ys) - 1)]
        self._count += len(ys)

    def plot(self) -> Plot:
        points = sorted(set(self._ends).union(*self._buckets), key=lambda point: point.position)
        return Plot(x=[point.x for point in points], y=[point.y for point in points], count=self._count)


class MetricsReader:
    """Reads one replica's metrics file incrementally, for all pages that show it. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reset()

    def _reset(self) -> None:
        self._curves: dict[str, Curve] = {}
        self._read = self._lines = self._skipped = 0
        self._truncated = False
        self._inside_long_line = False

    def update(self, file: Stream, seconds: float, ended: bool = False) -> Plots:
        """Read new lines for about ``seconds``, and return the plots. An unfinished line counts once ``ended``."""
        deadline = time.monotonic() + seconds
        with self._lock:
            while True:
                chunk = file.read(self._read, _PAGE)
                if chunk.size < self._read:  # A restarted program opened the file for writing, not appending.
                    self._reset()
                    continue
                behind = bool(chunk.data) and chunk.end < chunk.size
                self._parse(chunk.data, last=ended and not behind)
                if not behind or time.monotonic() >= deadline:
                    break
            return Plots(
                curves={name: curve.plot() for name, curve in self._curves.items()},
                skipped=self._skipped,
                truncated=self._truncated,
                read=self._read,
                size=chunk.size,
                behind=behind,
            )

    def _parse(self, data: bytes, *, last: bool) -> None:
        *lines, rest = data.split(b"\n")
        if self._inside_long_line and lines:
            self._inside_long_line, lines = False, lines[1:]
        if self._inside_long_line or len(rest) >= _PAGE:
            self._skipped += not self._inside_long_line
            self._inside_long_line, rest = True, b""
        elif last:
            lines, rest = [*lines, rest], b""
        self._read += len(data) - len(rest)
        for name, (xs, ys) in self._columns(lines).items():
            if name in self._curves or (len(self._curves) < MAX_CURVES and len(name) <= _MAX_NAME_LENGTH):
                self._curves.setdefault(name, Curve()).extend(xs, ys)
            else:
                self._truncated = True

    def _columns(self, lines: list[bytes]) -> dict[str, tuple[list[float], list[float]]]:
        columns: dict[str, tuple[list[float], list[float]]] = {}
        for line in filter(bytes.strip, lines):
            self._lines += 1
            try:
                numbers = dict(_numbers(_decode(line)))
            except (msgspec.DecodeError, ValueError, RecursionError):
                self._skipped += 1
                continue
            step = next((numbers[key] for key in STEP_KEYS if key in numbers), self._lines)
            for name, value in numbers.items():
                if name not in _NOT_PLOTTED:
                    xs, ys = columns.get(name) or columns.setdefault(name, ([], []))
                    xs.append(step)
                    ys.append(value)
        return columns


def _numbers(entry: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield an entry's numbers. Those of ``{"val": {"loss": 1}}`` are named as ``val/loss``."""
    for key, value in entry.items():
        if type(value) in _NUMBERS:
            if abs(value) > _MAX_NUMBER:
                raise ValueError("a browser would read this integer as infinity")
            yield prefix + key, value
        elif type(value) is dict:
            yield from _numbers(value, f"{prefix}{key}/")


def _merged(*buckets: tuple[Point, Point]) -> tuple[Point, Point]:
    return min(low for low, _ in buckets), max(high for _, high in buckets)
