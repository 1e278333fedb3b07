"""Formats and prints the commands' output."""

import json
from collections.abc import Mapping, Sequence

import pendulum
from tabulate import tabulate  # type: ignore[import-untyped, unused-ignore]

from airflow_torchx.runtime.text import readable


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    cells = [{name.upper(): "-" if value is None else plain(value) for name, value in row.items()} for row in rows]
    print(tabulate(cells, headers="keys", tablefmt="plain", disable_numparse=True))


def plain(value: object) -> str:
    """Return a job's text without terminal control codes."""
    return readable(str(value).encode(errors="replace")).replace("\r", "")


def one_line(value: object) -> str:
    return " ".join(plain(value).split())


def task_name(task_id: str, map_index: int) -> str:
    return task_id if map_index < 0 else f"{task_id}[{map_index}]"


def format_age(seconds: float) -> str:
    """Return a duration in its largest unit, as in ``3d``."""
    age = pendulum.duration(seconds=max(0, int(seconds)))
    counts = {"d": age.in_days(), "h": age.in_hours(), "m": age.in_minutes(), "s": age.in_seconds()}
    return next((f"{count}{unit}" for unit, count in counts.items() if count), "0s")
