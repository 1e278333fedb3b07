"""Thins any number of points to curves of a bounded size."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

MAX_BUCKETS = 512
MAX_CURVES = 48
_MAX_NAME_LENGTH = 200
_MAX_GAPS = 20

#: The x and the y values of each metric.
Columns = Mapping[str, tuple[Sequence[float], Sequence[float]]]


class Point(NamedTuple):
    """A point of a curve. Points sort by ``y``."""

    y: float
    #: Its index in the curve. ``x`` does not give the order, as a restart repeats steps.
    position: int
    x: float


class Plot(TypedDict):
    #: The finite points.
    x: list[float]
    y: list[float]
    count: int
    #: The newest value, as ``for_json`` gives it.
    last: float | str
    #: Where each of the first few stretches of NaN or infinities begins, and its first value.
    gaps: list[tuple[float, float | str]]


def for_json(value: float) -> float | str:
    """Return a number as it is, but NaN and the infinities, which JSON lacks, by their names."""
    return value if math.isfinite(value) else json.dumps(value)


class Curve:
    """Keeps the lowest and the highest point of each bucket, so that no spike is lost. Buckets double as needed."""

    def __init__(self) -> None:
        self._count = 0
        self._width = 1
        self._buckets: list[tuple[Point, Point]] = []
        self._ends: list[Point] = []
        self._last = 0.0
        self._gaps: list[tuple[float, float | str]] = []

    def extend(self, xs: Sequence[float], ys: Sequence[float]) -> None:
        if not all(map(math.isfinite, ys)):
            for x, before, y in zip(xs, (self._last, *ys), ys, strict=False):
                if math.isfinite(before) and not math.isfinite(y) and len(self._gaps) < _MAX_GAPS:
                    self._gaps.append((x, for_json(y)))
            finite = [at for at, y in enumerate(ys) if math.isfinite(y)]
            self._add([xs[at] for at in finite], [ys[at] for at in finite])
        else:
            self._add(xs, ys)
        self._last = ys[-1] if ys else self._last

    def plot(self) -> Plot:
        points = sorted(set(self._ends).union(*self._buckets), key=lambda point: point.position)
        xs, ys = [point.x for point in points], [point.y for point in points]
        return Plot(x=xs, y=ys, count=self._count, last=for_json(self._last), gaps=list(self._gaps))

    def _add(self, xs: Sequence[float], ys: Sequence[float]) -> None:
        def point(index: int) -> Point:
            return Point(ys[index], self._count + index, xs[index])

        if not ys:
            return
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


class Curves:
    """The curves of one source, by name."""

    def __init__(self) -> None:
        self._curves: dict[str, Curve] = {}
        #: Whether the source names more metrics than are kept.
        self.truncated = False

    def extend(self, columns: Columns) -> None:
        for name, (xs, ys) in columns.items():
            if name in self._curves or (len(self._curves) < MAX_CURVES and len(name) <= _MAX_NAME_LENGTH):
                self._curves.setdefault(name, Curve()).extend(xs, ys)
            else:
                self.truncated = True

    def plots(self) -> dict[str, Plot]:
        return {name: curve.plot() for name, curve in self._curves.items()}


def _merged(*buckets: tuple[Point, Point]) -> tuple[Point, Point]:
    return min(low for low, _ in buckets), max(high for _, high in buckets)
