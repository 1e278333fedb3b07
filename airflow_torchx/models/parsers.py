"""Parsers for single values as people type them. Each raises a ``ValueError`` that gives the remedy."""

import difflib
import math
import numbers
import os
import re
import reprlib
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from typing import TypeVar

import pendulum

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.runtime.units import megabytes_in

T = TypeVar("T")

#: What Slurm itself plans with for a job that has no limit.
UNLIMITED = timedelta(days=365)

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_COUNT = re.compile(r"\+?(\d{1,18}|\d{1,3}(?:_\d{3}){1,5})(?:\.0{0,2})?")  # 1.000 is a thousand in half the world.
_MEMORY = re.compile(rf"({_DECIMAL})\s*(?:([kmgt])(?:i?b?))?")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_CLOCK = re.compile(r"(?:(\d+)(?:-| days?, ))?(\d+(?::\d+){0,2})(\.\d+)?")
_UNIT = "s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?"
_SPAN = re.compile(rf"(?<![\d.])({_DECIMAL})\s*({_UNIT})(?![a-z])[\s,]*")
_UNITS = {unit[0]: unit for unit in ("seconds", "minutes", "hours", "days", "weeks")}
_LONGEST_SCALAR = 100

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def parse(field: str, value: object, parser: Callable[[object], T], *, secret: bool = False) -> T:
    """Parse one value, or raise ``InvalidJob`` with its field's name. The message leaves a ``secret`` value out."""
    try:
        return parser(value)
    except ValueError as error:
        raise InvalidJob(f"{field} {error}" if secret else f"{field}={shown(value)} {error}") from None


def shown(value: object) -> str:
    """Return a value's ``repr``, cut to fit a message."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python refuses to print a number of thousands of digits.
        return "..."


def kind_of(value: object) -> str:
    """Return the value's type for a message: ``a list``, ``an int``."""
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the remedy for an unknown name: the nearest known one, or else all of them."""
    names = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word[:_LONGEST_SCALAR].lower(), names, n=1)
    return f"did you mean {names[near[0]]!r}?" if near else f"use one of {', '.join(sorted(names.values()))}"


def is_blank(value: object) -> bool:
    """Return whether a value was left out: None, an empty field, or what a template makes of None."""
    return value is None or (isinstance(value, str) and value.strip() in ("", "None"))


def is_template(text: str) -> bool:
    """Return whether the text holds a Jinja template."""
    return "{{" in text or "{%" in text


def text(value: object) -> str:
    """Read a name or a path."""
    if isinstance(value, bool) or not isinstance(value, (str, os.PathLike, numbers.Number)):
        raise ValueError(f"is {kind_of(value)}; write a string")
    result = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if "\0" in result:
        raise ValueError("holds a NUL character; remove it")
    return result.strip()


def choice(*choices: str) -> Callable[[object], str]:
    """Return a parser for one of these names, in any case."""

    def parser(value: object) -> str:
        for name in choices:
            if re.sub(r"[- ]", "_", name.lower()) == re.sub(r"[- ]", "_", _word(value)):
                return name
        raise ValueError(f"is not known; use one of {', '.join(choices)}")

    return parser


def count(value: object) -> int:
    match = _COUNT.fullmatch(_word(value))
    if not match:
        raise ValueError("is not a count; write a whole number, 0 or more")
    return int(match[1])


def positive(value: object) -> int:
    match = _COUNT.fullmatch(_word(value))
    if not (match and int(match[1])):
        raise ValueError("is not a positive count; write a whole number, 1 or more")
    return int(match[1])


def boolean(value: object) -> bool:
    if _word(value) not in _BOOLEANS:
        raise ValueError("is not a boolean; write True or False")
    return _BOOLEANS[_word(value)]


def signal_name(value: object) -> str:
    """Read a signal: its name in any case, with or without SIG, or its number."""
    word = _word(value).upper()
    for known in signal.Signals:
        if word in (known.name, known.name.removeprefix("SIG"), str(known.value)):
            return known.name
    raise ValueError('is not a signal; write its name, such as "SIGKILL"')


def megabytes(value: object) -> int:
    """Read an amount of memory. As with Slurm and TorchX, G and GB both mean 1024 M."""
    match = _MEMORY.fullmatch(_word(value))
    amount = float(match[1]) * megabytes_in(match[2] or "") if match else 0
    if not (match and amount and (match[2] or _COUNT.fullmatch(match[1]))):
        raise ValueError('is not an amount of memory; write megabytes, such as 4096, or add a unit, such as "16G"')
    return math.ceil(amount)


def number(value: object) -> float:
    """Read a number that is not negative. A duration counts as its seconds."""
    try:
        result = value.total_seconds() if isinstance(value, timedelta) else float(_word(value))
    except ValueError:
        result = _with_units(_word(value))
    if not 0 <= result < math.inf:
        raise ValueError("is not a number; write one that is 0 or more")
    return result


def seconds(value: object) -> float:
    """Read a positive duration: seconds, a timedelta, or text such as ``"90s"``."""
    with suppress(ValueError):
        if result := number(value):
            return result
    raise ValueError("is not a duration; write a positive number of seconds, or pass a timedelta")


def age(value: object) -> float:
    """Read how long ago something was, in seconds. It needs a unit."""
    if str(value).strip().replace(".", "").isdecimal():
        raise ValueError("has no unit; write, say, 12h or 30d")
    if re.search(r"\d\s*m\b", str(value), re.IGNORECASE):
        raise ValueError("could mean minutes or months; write, say, 6min or 180d")
    with suppress(ValueError):
        return seconds(value)
    raise ValueError("is not a duration; write, say, 12h or 30d")


def time_limit(value: object, *, ambiguous_on: str | None = None) -> timedelta:
    """Read a timedelta, one of Slurm's spellings, or text such as ``"4h"``. A bare number is minutes.

    :param ambiguous_on: The scheduler's name, if its users read ``1:30`` as hours and minutes.
    """
    word = _word(value)
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif word in ("unlimited", "infinite"):
        return UNLIMITED
    elif re.fullmatch(_DECIMAL, word):
        total = float(word) * 60
    elif match := _CLOCK.fullmatch(word):
        parts = [int(part) for part in match[2].split(":")]
        in_minutes = not match[1] and len(parts) == 2
        if in_minutes and ambiguous_on:
            first, second = parts
            raise ValueError(
                f'is ambiguous on {ambiguous_on}; write "{first:02}:{second:02}:00" for hours and minutes, '
                f'"00:{first:02}:{second:02}" for minutes and seconds, or pass a timedelta'
            )
        units = ("minutes", "seconds") if in_minutes else ("hours", "minutes", "seconds")
        total = _total_seconds([("days", int(match[1] or 0)), *zip(units, parts, strict=False)])
        if match[3] and len(parts) < 3:
            total = math.nan
    else:
        total = _with_units(word)
    if not 0 < total <= 10 * UNLIMITED.total_seconds():
        raise ValueError('is not a time limit; write minutes, "04:00:00", "2-12:00:00" or "4h", or pass a timedelta')
    return timedelta(seconds=total)


def _word(value: object) -> str:
    """Return a scalar's text, in lower case. Anything else has none, and so matches nothing."""
    value = value.value if isinstance(value, Enum) else value
    if isinstance(value, int) and value.bit_length() > _LONGEST_SCALAR:
        return ""
    word = str(value).strip().lower() if isinstance(value, (str, numbers.Number)) else ""
    return word if len(word) <= _LONGEST_SCALAR else ""


def _with_units(word: str) -> float:
    """Return the seconds in ``1h30m``, in ``4 hours`` as pendulum prints it, or in ISO 8601's ``PT4H``; else NaN."""
    if iso := re.fullmatch(r"p((?:\d+[wd])*)(?:t(.+))?", word):
        word = iso[1] + (iso[2] or "")
    if not word or _SPAN.sub("", word):
        return math.nan
    return _total_seconds((_UNITS[unit[0]], float(amount)) for amount, unit in _SPAN.findall(word))


def _total_seconds(amounts: Iterable[tuple[str, float]]) -> float:
    """Add up amounts of pendulum's units. Return NaN for more than a duration can hold."""
    try:
        return sum(pendulum.duration(**{unit: amount}).total_seconds() for unit, amount in amounts)
    except OverflowError:
        return math.nan
