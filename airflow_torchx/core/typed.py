"""Input as people type it. Each parser raises ``ValueError`` with the remedy; ``parse`` adds the field and value."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from airflow_torchx.exceptions import InvalidJob

T = TypeVar("T")


def parse(field: str, value: object, parser: Callable[[object], T]) -> T:
    try:
        return parser(value)
    except ValueError as error:
        raise InvalidJob(f"{field}={value!r} {error}") from None


def count(value: object) -> int:
    if isinstance(value, bool) or not str(value).strip().isdecimal():
        raise ValueError("is not a count; write a whole number, 0 or more")
    return int(str(value))


def boolean(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false"):
        raise ValueError("is not a boolean; write True or False")
    return text == "true"


def seconds(value: object) -> float:
    """Read a positive duration, given in seconds or as a timedelta."""
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("is not a duration; write a positive number of seconds, or pass a timedelta")
    return number
