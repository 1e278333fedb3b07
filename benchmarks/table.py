"""The rows that every benchmark returns, and the table that they make."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Row(NamedTuple):
    measure: str
    result: str
    target: str
    met: bool


def render(rows: Iterable[Row]) -> str:
    """Return the rows as a Markdown table."""
    lines = ["| Measure | Result | Target | Met |", "|---|---|---|---|"]
    lines += [f"| {row.measure} | {row.result} | {row.target} | {'yes' if row.met else '**no**'} |" for row in rows]
    return "\n".join(lines)
