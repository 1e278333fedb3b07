"""Reads a metrics or usage file of any length into curves. Each byte is read once."""

import json
import math
import threading
from collections.abc import Iterator
from typing import Any, TypedDict

import msgspec

from airflow_torchx.backends.cluster_client import LogChunk
from airflow_torchx.runtime.text import storable
from airflow_torchx.ui.curves import Curves, Plot

#: The keys that give a line's x value, in order of preference. Without one, x is the line's number.
STEP_KEYS = ("step", "global_step", "iteration")
PAGE = 256 << 10
_NOT_PLOTTED = frozenset({*STEP_KEYS, "time", "timestamp"})
_NUMBERS = (int, float)
_MAX_NUMBER = 1e308
#: How loggers that keep to strict JSON write the values that it lacks.
_NOT_FINITE = frozenset({"NaN", "nan", "Infinity", "inf", "-Infinity", "-inf"})

_decode_strictly = msgspec.json.Decoder().decode


class Plots(TypedDict):
    curves: dict[str, Plot]
    skipped: int
    #: Whether there are more metrics than are plotted.
    truncated: bool
    #: The bytes read so far, and whether more are waiting.
    read: int
    size: int
    behind: bool


class MetricsReader:
    """Follows one file, for all pages that show it. It is thread-safe."""

    def __init__(self, x_keys: tuple[str, ...] = STEP_KEYS) -> None:
        self._x_keys = x_keys
        self._lock = threading.Lock()
        self._reset()

    def _reset(self) -> None:
        self._curves = Curves()
        #: Where to read next, and whether more bytes are waiting there.
        self.offset, self.behind = 0, True
        self._size = self._lines = self._skipped = 0
        self._inside_long_line = False

    def feed(self, chunk: LogChunk, *, ended: bool = False) -> None:
        """Take up to ``PAGE`` bytes from ``offset``. An unfinished line counts once the job has ``ended``."""
        with self._lock:
            if chunk.size < self.offset:  # A restarted program opened the file for writing, not appending.
                self._reset()
            elif chunk.start == self.offset:  # Otherwise another page was quicker.
                self._size, self.behind = chunk.size, chunk.end < chunk.size
                self._parse(chunk.data, last=ended and not self.behind)

    def plots(self) -> Plots:
        with self._lock:
            return Plots(
                curves=self._curves.plots(),
                skipped=self._skipped,
                truncated=self._curves.truncated,
                read=self.offset,
                size=self._size,
                behind=self.behind,
            )

    def _parse(self, data: bytes, *, last: bool) -> None:
        *lines, rest = data.split(b"\n")
        if self._inside_long_line and lines:
            self._inside_long_line, lines = False, lines[1:]
        if self._inside_long_line or len(rest) >= PAGE:
            self._skipped += not self._inside_long_line
            self._inside_long_line, rest = True, b""
        elif last:
            lines, rest = [*lines, rest], b""
        self.offset += len(data) - len(rest)
        self._curves.extend(self._columns(lines))

    def _columns(self, lines: list[bytes]) -> dict[str, tuple[list[float], list[float]]]:
        columns: dict[str, tuple[list[float], list[float]]] = {}
        for line in filter(bytes.strip, lines):
            self._lines += 1
            if (numbers := _parse_line(line)) is None:
                self._skipped += 1
                continue
            steps = (numbers[key] for key in self._x_keys if key in numbers)
            step = next(filter(math.isfinite, steps), self._lines)
            for name, value in numbers.items():
                if name not in _NOT_PLOTTED:
                    xs, ys = columns.get(name) or columns.setdefault(name, ([], []))
                    xs.append(step)
                    ys.append(value)
        return columns


def last_values(tail: bytes) -> dict[str, float]:
    """Return the newest value of each metric in the end of a file. A line that is cut off does not count."""
    values: dict[str, float] = {}
    for line in tail.split(b"\n"):
        values.update(_parse_line(line) or {})
    return {name: value for name, value in values.items() if name not in _NOT_PLOTTED}


def _parse_line(line: bytes) -> dict[str, float] | None:
    """Return a line's numbers by name, or None if it is not a JSON object."""
    try:
        try:
            entry = _decode_strictly(line)
        except msgspec.DecodeError:  # Python's slower parser also reads NaN, the infinities and a byte order mark.
            entry = json.loads(line, object_hook=lambda each: {storable(key): each[key] for key in each})
        return dict(_numbers(entry)) if type(entry) is dict else None
    except (ValueError, RecursionError):
        return None


def _numbers(entry: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield an entry's numbers. Those of ``{"val": {"loss": 1}}`` are named as ``val/loss``."""
    for key, value in entry.items():
        if type(value) in _NUMBERS:
            too_large = abs(value) > _MAX_NUMBER  # A browser would read it as infinity too.
            yield prefix + key, (math.inf if value > 0 else -math.inf) if too_large else value
        elif type(value) is dict:
            yield from _numbers(value, f"{prefix}{key}/")
        elif type(value) is str and value in _NOT_FINITE:
            yield prefix + key, float(value)
