"""Turns the members of a sweep into a sorted table. These functions are pure."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Query

from airflow_torchx.runtime.text import storable
from airflow_torchx.ui.curves import for_json
from airflow_torchx.ui.logs import Stream

MAX_ROWS = 200
#: The most columns of arguments, of the result, and of metrics.
_MAX_COLUMNS = 12
_LONGEST_CELL = 200
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"([-+]*[A-Za-z][\w.-]*)=(.*)", re.DOTALL)

Cell = float | str


@dataclass
class Member:
    """An instance of a mapped task, or an item of ``each`` or of an array."""

    index: int
    state: str
    #: Why it failed or waits.
    message: str | None = None
    arguments: dict[str, Cell] = field(default_factory=dict)
    result: Any = None
    metrics_file: Stream | None = None
    ended: bool = False
    #: Whether the TensorBoard files of its job are its own.
    has_own_job: bool = False
    #: The newest value of each of its metrics.
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass
class TableQuery:
    #: ``index``, ``state``, or the key of a column.
    sort: Annotated[str, Query(max_length=300)] = "index"
    descending: bool = False
    #: The metric whose curves are wanted. By default it is the first.
    metric: Annotated[str | None, Query(max_length=200)] = None


def cells(value: Any, name: str = "") -> dict[str, Cell]:
    """Return a JSON value as cells by name. Those of ``{"val": {"loss": 1}}`` are named as ``val.loss``."""
    if isinstance(value, dict):
        parts = (cells(item, f"{name}.{key}" if name else str(key)) for key, item in value.items())
        return {key: cell for part in parts for key, cell in part.items()}
    if value is None:
        return {}
    if type(value) is float or (type(value) is int and abs(value) < 2**53):
        return {storable(name): value}
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return {storable(name): storable(text[:_LONGEST_CELL])}


def arguments_of(fields: Mapping[str, Any]) -> dict[str, Cell]:
    """Return a task's rendered fields as cells. In a command line, ``--lr 0.1`` and ``lr=0.1`` each make one."""
    found: dict[str, Cell] = {}
    for name, value in fields.items():
        if name in ("args", "component_args", "op_args") and isinstance(value, list):
            found |= cells(dict(_options(name, value)))
        elif name != "secret_env":
            found |= cells(value, "" if name in ("op_kwargs", "component_args") and isinstance(value, dict) else name)
    return found


def _options(name: str, words: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    texts = [word if isinstance(word, str) else "" for word in words]
    for at, word in enumerate(words):
        if _OPTION.fullmatch(texts[at]):
            yield word, True  # The next word replaces this, if it is the option's value.
        elif at and _OPTION.fullmatch(texts[at - 1]):
            yield texts[at - 1], word
        elif assignment := _ASSIGNMENT.fullmatch(texts[at]):
            yield assignment[1], assignment[2]
        else:
            yield f"{name}[{at}]", word


def table(members: Sequence[Member], query: TableQuery) -> tuple[dict[str, Any], list[Member]]:
    """Return the table's columns and first rows, and the members of those rows."""
    groups: dict[str, Sequence[Mapping[str, Cell]]] = {
        "argument": [member.arguments for member in members],
        "result": [cells(member.result) for member in members],
        "metric": [member.metrics for member in members],
    }
    columns = [
        (group, name)
        for group, rows in groups.items()
        for name in (_differing(rows) if group == "argument" else _names(rows))[:_MAX_COLUMNS]
    ]
    sorted_group, _, sorted_name = query.sort.partition(":")
    values: list[Cell | None] = [member.state if query.sort == "state" else member.index for member in members]
    if sorted_group in groups:
        values = [row.get(sorted_name) for row in groups[sorted_group]]
    shown = _order(values, query.descending)[:MAX_ROWS]
    rows = [
        {
            **{key: getattr(members[at], key) for key in ("index", "state", "message")},
            "cells": [_shown(groups[group][at].get(name)) for group, name in columns],
        }
        for at in shown
    ]
    return {"columns": columns, "rows": rows}, [members[at] for at in shown]


def _names(rows: Sequence[Mapping[str, Cell]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _differing(rows: Sequence[Mapping[str, Cell]]) -> list[str]:
    """Return the arguments that tell the members apart. Those of a member that has not started are not known."""
    known = [row for row in rows if row]
    return [name for name in _names(known) if len({row.get(name) for row in known}) > 1]


def _order(values: Sequence[Cell | None], descending: bool) -> list[int]:
    """Return positions: of numbers, then of text, then of what is missing or not finite, which never comes first."""
    numbers: list[tuple[Cell, int]] = []
    texts: list[tuple[Cell, int]] = []
    rest: list[tuple[Cell, int]] = []
    for at, value in enumerate(values):
        try:
            number = math.nan if value is None else float(value)
        except ValueError:
            texts.append((str(value), at))
        else:
            (numbers if math.isfinite(number) else rest).append((number, at))
    for part in (numbers, texts):
        part.sort(key=lambda pair: pair[0], reverse=descending)
    return [at for part in (numbers, texts, rest) for _, at in part]


def _shown(cell: Cell | None) -> Cell | None:
    return cell if cell is None or isinstance(cell, str) else for_json(cell)
