"""Validates ``failure_rules``, with which a task or a connection says what kind of failure an exit is."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, TypeVar

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.validation import UnquotedError, parsed_by
from airflow_torchx.runtime.plan import FailureRule
from airflow_torchx.runtime.text import storable

T = TypeVar("T")

MAX_RULES = 100
MAX_TEXT = 1000
_KINDS = ("application", "transient", "node_failure", "out_of_memory", "preempted", "time_limit", "stalled")
_EXAMPLE = '[{"exit_code": 75, "kind": "transient"}, {"pattern": "loss is NaN", "kind": "application"}]'


def _rules(value: object) -> tuple[FailureRule, ...]:
    items = [value] if isinstance(value, Mapping) else collection_parsers.sequence(value)
    if items is None or not all(isinstance(item, Mapping) for item in items):
        raise ValueError(f"is not a list of dicts; write one such as {_EXAMPLE}")
    if len(items) > MAX_RULES:
        raise UnquotedError(f"has {len(items):,} rules; keep it to {MAX_RULES}")
    return tuple(_rule(f"failure_rules[{index}]", item) for index, item in enumerate(items))


def _rule(name: str, item: Mapping[str, object]) -> FailureRule:
    given = {key: value for key, value in item.items() if value is not None and value != ""}
    for key in item.keys() - FailureRule.__annotations__.keys():
        suggestion = parsers.suggestion(str(key), FailureRule.__annotations__)
        raise InvalidJob(f"{name} has the unknown key {parsers.shown(key)}; {suggestion}")
    if "exit_code" not in given and "pattern" not in given:
        raise InvalidJob(f"{name} has nothing to match; give it an exit_code, a pattern or both")
    if "kind" not in given:
        raise InvalidJob(f"{name} has no kind; give it one of {', '.join(_KINDS)}")

    def field(key: str, parser: Callable[[object], T]) -> T | None:
        return parsers.parse(f'{name}["{key}"]', given[key], parser) if key in given else None

    return FailureRule(
        kind=parsers.parse(f'{name}["kind"]', given["kind"], _kind),
        exit_code=field("exit_code", _exit_code),
        pattern=field("pattern", _pattern),
        hint=field("hint", _hint),
    )


def _kind(value: object) -> str:
    kind = parsers.text(value).lower()
    if kind not in _KINDS:
        raise ValueError(f"is not a kind that a rule can give; {parsers.suggestion(kind, _KINDS)}")
    return kind


def _exit_code(value: object) -> int:
    with suppress(ValueError):
        if 0 < (code := parsers.count(value)) < 256:
            return code
    raise ValueError("is not the exit code of a failure; give one from 1 to 255, or 128 plus its number for a signal")


def _pattern(value: object) -> str:
    if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        flags = "".join(letter for letter in "aisx" if value.flags & re.RegexFlag[letter.upper()])
        value = f"(?{flags}){value.pattern}" if flags else value.pattern
    if not isinstance(value, str):
        raise ValueError(f"is {parsers.kind_of(value)}; write a regular expression as a string")
    if len(value) > MAX_TEXT:
        raise ValueError(f"is longer than {MAX_TEXT:,} characters; split it into several rules")
    if not value.strip():
        raise ValueError("has nothing to match; write a part of the line that the program prints")
    try:
        re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression ({error}); correct it, or pass it through re.escape") from None
    return value


def _hint(value: object) -> str:
    hint = storable(" ".join(parsers.text(value).split()))
    if len(hint) > MAX_TEXT:
        raise ValueError(f"is longer than {MAX_TEXT:,} characters; keep it to a sentence")
    return hint


FailureRules = Annotated[tuple[FailureRule, ...], parsed_by(_rules)]
