"""A log of any size, a window at a time. Every position is a byte offset, so no request reads what lies before it."""

from __future__ import annotations

import time
from typing import TypedDict

from airflow_torchx.runtime.text import as_on_a_terminal, readable
from airflow_torchx.ui.stream import Stream

WINDOW = 64 << 10
MOST_LINES = 1000
MOST_MATCHES = 200
_SEARCH_PAGE = 2 << 20
_SEARCH_SECONDS = 0.5
#: Bytes shown on each side of a match.
_CONTEXT = 300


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
    #: Where to go on. The search is over when it has reached ``size``.
    end: int
    size: int


def newest(log: Stream, offset: int) -> Window:
    """Return what follows ``offset``. If that is more than a window, return its end."""
    start, data, size = log.read(offset, WINDOW, newest=True)
    return _window(*_last_lines(start, data, torn=start > offset), size)


def after(log: Stream, offset: int) -> Window:
    start, data, size = log.read(offset, WINDOW)
    *lines, rest = data.split(b"\n", MOST_LINES)
    return _window(start, data[: len(data) - len(rest)] if len(lines) == MOST_LINES else data, size)


def before(log: Stream, offset: int) -> Window:
    start, data, size = log.read(max(0, offset - WINDOW), min(offset, WINDOW))
    return _window(*_last_lines(start, data, torn=start > 0), size, whole=True)


def search(log: Stream, text: str, offset: int) -> Search:
    """Find lines that hold ``text``, in either case of A to Z, for a bounded time.

    It takes no regular expression, since a viewer's could keep the server busy for ever.
    """
    needle, deadline = text.encode().lower(), time.monotonic() + _SEARCH_SECONDS
    matches: list[Match] = []
    while True:
        _, data, size = log.read(offset, _SEARCH_PAGE)
        # The next page starts with the line that this one cuts, or overlaps it if that line fills the page.
        length = len(data) if offset + len(data) >= size else data.rfind(b"\n") + 1 or len(data) - len(needle) + 1
        lowered, position = data.lower(), 0
        while 0 <= (hit := lowered.find(needle, position)) < length:
            first = data.rfind(b"\n", 0, hit) + 1
            position = data.find(b"\n", hit) + 1 or len(data)
            first = max(first, hit - _CONTEXT)
            line = data[first : min(position, hit + len(needle) + _CONTEXT)]
            matches.append(Match(offset=offset + first, line=readable(line).rstrip()))
            if len(matches) == MOST_MATCHES:
                return Search(matches=matches, end=offset + position, size=size)
        offset += length
        if offset >= size or not data or time.monotonic() > deadline:
            return Search(matches=matches, end=offset, size=size)


def _last_lines(start: int, data: bytes, *, torn: bool) -> tuple[int, bytes]:
    """Drop the first line if it is torn and not the only one, and the oldest lines past the limit."""
    pieces = data.rsplit(b"\n", MOST_LINES + 1)
    dropped = len(pieces[0]) + 1 if len(pieces) > MOST_LINES + 1 or (torn and b"\n" in data[:-1]) else 0
    return start + dropped, data[dropped:]


def _window(start: int, data: bytes, size: int, *, whole: bool = False) -> Window:
    *lines, rest = data.split(b"\n")
    if rest and (whole or len(rest) >= WINDOW):  # A line longer than a window comes in pieces.
        lines, rest = [*lines, rest], b""
    return Window(
        lines=[as_on_a_terminal(line) for line in lines],
        start=start,
        end=start + len(data) - len(rest),
        unfinished=as_on_a_terminal(rest) if start + len(data) >= size else "",
        size=size,
    )
