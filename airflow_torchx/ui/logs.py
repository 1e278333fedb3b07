"""Reads and searches a log of any size in windows. Positions are byte offsets, so no request reads it all."""

import re
import time
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, TypedDict

from airflow_torchx.backends.cluster_client import ClusterClient, LogChunk, LogRange
from airflow_torchx.runtime.text import TERMINAL_CODES, last_redraw, readable

WINDOW = 64 << 10
MAX_LINES = 1000
MAX_MATCHES = 200
_SEARCH_PAGE = 2 << 20
_SEARCH_SECONDS = 0.5
#: Bytes shown on each side of a match.
_CONTEXT = 300
_TERMINAL_CODES = re.compile(TERMINAL_CODES.pattern.encode())


class Stream(NamedTuple):
    """One log or metrics file of one replica."""

    client: ClusterClient
    app_id: str
    replica: str
    name: str

    def read(self, offset: int, limit: int, *, newest: bool = False) -> LogChunk:
        return self.client.read([LogRange(self.app_id, self.replica, offset, limit, self.name, newest)])[0]


class Window(TypedDict):
    #: The whole lines between ``start`` and ``end``.
    lines: list[str]
    start: int
    end: int
    #: The stream's last line while it has no line end, such as a progress bar. It lies after ``end``.
    unfinished: str
    size: int


class Match(TypedDict):
    offset: int
    line: str


class Search(TypedDict):
    matches: list[Match]
    #: The offset from which to continue. The search is complete when this reaches ``size``.
    end: int
    size: int


def newest(log: Stream, offset: int) -> Window:
    """Return the lines after ``offset``, or only the last of them if they do not fit in a window."""
    start, data, size = log.read(offset, WINDOW, newest=True)
    return _window(*_last_lines(start, data, mid_line=start > offset), size)


def after(log: Stream, offset: int) -> Window:
    start, data, size = log.read(offset, WINDOW)
    *lines, rest = data.split(b"\n", MAX_LINES)
    return _window(start, data[: len(data) - len(rest)] if len(lines) == MAX_LINES else data, size)


def before(log: Stream, offset: int) -> Window:
    start, data, size = log.read(max(0, offset - WINDOW), min(offset, WINDOW))
    return _window(*_last_lines(start, data, mid_line=start > 0), size, whole=True)


def search(log: Stream, text: str, offset: int) -> Search:
    """Search a bounded time for lines that contain ``text``, ignoring colour codes and the case of ASCII letters.

    It takes no regular expression, since a user's could keep the server busy for ever.
    """
    needle, deadline = text.encode().lower(), time.monotonic() + _SEARCH_SECONDS
    matches: list[Match] = []
    while True:
        _, data, size = log.read(offset, _SEARCH_PAGE)
        # The next page starts with the line that this one cuts, or overlaps it if that line fills the page.
        length = len(data) if offset + len(data) >= size else data.rfind(b"\n") + 1 or len(data) - len(needle) + 1
        for start, end, line in _matching_lines(data, needle, length):
            matches.append(Match(offset=offset + start, line=readable(line).rstrip()))
            if len(matches) == MAX_MATCHES:
                return Search(matches=matches, end=offset + end, size=size)
        offset += length
        if offset >= size or not data or time.monotonic() > deadline:
            return Search(matches=matches, end=offset, size=size)


def _matching_lines(data: bytes, needle: bytes, length: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield where each matching line in ``data[:length]`` starts and ends, and its text around the match."""
    plain = _TERMINAL_CODES.sub(b"", data)  # It has the same lines, as no code spans two.
    has_codes, lowered = len(plain) < len(data), plain.lower()
    starts = [0, *accumulate(len(line) + 1 for line in data.split(b"\n"))] if has_codes else []
    position = number = 0
    while (hit := lowered.find(needle, position)) >= 0:
        number += plain.count(b"\n", position, hit)
        position = plain.find(b"\n", hit) + 1 or len(plain)
        first = max(plain.rfind(b"\n", 0, hit) + 1, hit - _CONTEXT)
        start, end = (starts[number], min(starts[number + 1], len(data))) if has_codes else (first, position)
        if (start if has_codes else hit) >= length:
            return
        yield start, end, plain[first : min(position, hit + len(needle) + _CONTEXT)]
        number += 1


def _last_lines(start: int, data: bytes, *, mid_line: bool) -> tuple[int, bytes]:
    """Drop the oldest lines past the limit, and the first line if it is partial and not the only one."""
    pieces = data.rsplit(b"\n", MAX_LINES + 1)
    dropped = len(pieces[0]) + 1 if len(pieces) > MAX_LINES + 1 or (mid_line and b"\n" in data[:-1]) else 0
    return start + dropped, data[dropped:]


def _window(start: int, data: bytes, size: int, *, whole: bool = False) -> Window:
    *lines, rest = data.split(b"\n")
    if rest and (whole or len(rest) >= WINDOW):  # A line longer than a window comes in pieces.
        lines, rest = [*lines, rest], b""
    return Window(
        lines=[last_redraw(line) for line in lines],
        start=start,
        end=start + len(data) - len(rest),
        unfinished=last_redraw(rest) if start + len(data) >= size else "",
        size=size,
    )
