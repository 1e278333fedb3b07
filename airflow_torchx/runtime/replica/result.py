"""The job's result file, read into JSON that XCom can hold."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from typing import Any, TypedDict

from airflow_torchx.runtime import uncached
from airflow_torchx.runtime.text import MASK, SHORTEST, storable

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
# Airflow takes a dict with one of these for an object that it must import.
_RESERVED_KEYS = ("__classname__", "__id__", "__var")
# What a task sends to Airflow is packed as MessagePack.
_INTEGERS = range(-(2**63), 2**64)


class Result(TypedDict):
    value: Any
    #: Why the file cannot be used.
    problem: str | None
    #: What had to be changed in the value, for the task log.
    notices: list[str]


def read(path: str, redact: Callable[[str], str]) -> Result | None:
    """Return the result with its secrets masked, or None if the job wrote none."""
    result = Result(value=None, problem=None, notices=[])

    def with_notice(value: Any, notice: str) -> Any:
        if notice not in result["notices"]:
            result["notices"].append(notice)
        return value

    def clean(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            for key in _RESERVED_KEYS:
                if key in value:
                    raise ValueError(f"has the key {key!r}, which Airflow reserves; rename it")
            return {clean(key, depth): clean(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item, depth + 1) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return with_notice(None, "The result holds NaN or an infinity, which JSON lacks; each became null")
        if _is_secret_number(value, redact):
            return with_notice(MASK, f"The result holds a number that is a secret; it became {MASK!r}")
        if isinstance(value, int) and value not in _INTEGERS:
            notice = "The result holds integers over 64 bits, which XCom lacks; each became a string"
            value = with_notice(str(value), notice)
        return redact(storable(value)) if isinstance(value, str) else value

    try:
        if not uncached.exists(path):
            return None
        result["value"] = clean(_parse(path), 0)
    except RecursionError:
        result["problem"] = f"$TORCHX_RESULT_FILE is nested deeper than {MAX_DEPTH} levels; flatten it"
    except (OSError, ValueError) as error:
        result["problem"] = f"$TORCHX_RESULT_FILE {error}"
    return result


def _is_secret_number(value: object, redact: Callable[[str], str]) -> bool:
    """Return whether a number is itself a secret. A short one, or one that only contains a secret's digits, is not."""
    if type(value) not in (int, float):
        return False
    text = repr(value)
    whole = text[:-2] if text.endswith(".0") else text
    return len(whole) >= SHORTEST and MASK in (redact(text), redact(whole))


def _parse(path: str) -> Any:
    if not os.path.isfile(path):
        raise ValueError("is not a plain file; write one JSON value to it")
    size = os.path.getsize(path)
    if size > MAX_BYTES:
        raise ValueError(f"has {size:,} bytes, over the limit of 1 MiB; save the data to a file and return its path")
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except ValueError as error:
        raise ValueError(f"is not JSON ({error}); write one JSON value to it, as json.dump does") from None
