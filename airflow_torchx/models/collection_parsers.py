"""Parsers for dicts and lists as people type them, and as forms and templates turn them into text."""

import ast
import json
import numbers
import os
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time, timedelta
from enum import Enum
from typing import Any
from uuid import UUID

from airflow_torchx.models import limits, parsers

# A value may hold commas itself, as in `mail-type=END,FAIL,time=10`, so only one before the next `key=` separates.
_NEXT_PAIR = re.compile(r"[,;\n](?=[ \t]*[A-Za-z_][\w.-]*[ \t]*=)")
_JSON_WORDS = {"true": True, "false": False, "null": None}


def mapping(value: object) -> dict[str, Any]:
    """Read a dict, also from JSON, from Python's ``repr``, or from ``a=1,b=2`` as ``torchx run`` takes it."""
    if isinstance(value, str):
        value = _literal(value) if _trimmed(value).startswith(("{", "[", '"')) else _pairs(_trimmed(value))
        if isinstance(value, str):  # JSON that was encoded twice.
            return mapping(value)
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ValueError(f'is {parsers.kind_of(value)}; write a dict, such as {{"key": "value"}}')
    return {str(key): item for key, item in value.items()}


def sequence(value: object) -> list[Any] | None:
    """Return the items of a list, also of one that a template printed. Return None for anything else."""
    if isinstance(value, str) and _trimmed(value).startswith(("[", "(")):
        try:
            value = _literal(value)
        except ValueError:
            return None
    return list(value) if isinstance(value, Sequence) and not isinstance(value, (str, bytes)) else None


def words(value: object) -> tuple[str, ...]:
    """Read command-line arguments: a list, or one string that is split as a shell would split it."""
    items = sequence(value)
    if items is not None:
        return tuple(map(argument, items))
    line = parsers.text(value)
    try:
        return tuple(shlex.split(line))
    except ValueError:
        raise ValueError("has a quote that is not closed; close it, or pass a list") from None


def flags(value: object) -> tuple[str, ...]:
    """Read a scheduler's options. In a list, too, people write an option and its value as one item."""
    return tuple(word for item in words(value) for word in (words(item) if re.match(r"--?[\w-]+\s", item) else [item]))


def names(value: object) -> tuple[str, ...]:
    """Read a list of names, also from ``a,b`` or ``a;b``."""
    items = sorted(value) if isinstance(value, (set, frozenset)) else sequence(value)
    parts = re.split(r"[,;\n]", parsers.text(value)) if items is None else items
    return tuple(filter(None, map(parsers.text, parts)))


def lines(value: object) -> str:
    """Read shell lines: one string, or a list of them. A shell would take a carriage return for part of a word."""
    items = [value] if isinstance(value, str) else sequence(value) or [value]
    return "\n".join(map(parsers.text, items)).replace("\r\n", "\n")


def argument(value: object) -> str:
    """Return the text that a program gets for a value. A string stays as it is, and a dict or list becomes JSON."""
    if isinstance(value, Enum):
        return argument(value.value)
    if isinstance(value, (bytes, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, (date, time)):
        return value.isoformat()
    if isinstance(value, (str, numbers.Number, timedelta, UUID)):
        return str(value)
    if isinstance(value, (Mapping, Sequence)):
        check_nesting(value)
        try:
            return json.dumps(value, ensure_ascii=False, default=_for_json)
        except TypeError:
            raise ValueError("has a key that JSON cannot hold; use strings as keys") from None
    if value is None:
        raise ValueError('has no value; pass "" for an empty one, or check the task or template that it comes from')
    raise ValueError(f"is {parsers.kind_of(value)}; pass a string, a number, a path, a dict or a list")


def check_nesting(value: object) -> None:
    """Refuse dicts and lists that are nested past the limit, or that hold themselves."""
    level: Iterable[object] = [value]
    for _ in range(limits.NESTING + 1):
        containers = {id(each): each for each in level if isinstance(each, (Mapping, list, tuple))}.values()
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, Mapping) else each)]
    raise ValueError(f"is nested more than {limits.NESTING} levels deep; flatten it, or pass it in a file")


def _for_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Sequence) and not isinstance(value, bytes) else argument(value)


def _trimmed(text: str) -> str:
    return text.lstrip("\ufeff").strip()


def _literal(text: str) -> object:
    """Read JSON, or failing that a Python literal, which also allows single quotes, a last comma and comments."""
    if len(text) > limits.SETTINGS_BYTES:
        raise ValueError(f"is longer than {limits.size_text(limits.SETTINGS_BYTES)}; pass it in a file")
    try:
        return json.loads(_trimmed(text), strict=False)
    except json.JSONDecodeError as error:
        complaint = f"{error.msg} at line {error.lineno}, column {error.colno}"
    except RecursionError:
        complaint = f"it is nested more than {limits.NESTING} levels deep"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(_JsonWords().visit(ast.parse(_trimmed(text), mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        remedy = 'write straight quotes (") for the curly ones' if re.search("[\u201c\u201d]", text) else "correct it"
        raise ValueError(f"is not valid JSON ({complaint}); {remedy}") from None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _pairs(text: str) -> dict[str, str]:
    if parsers.is_blank(text) or text == "null":
        return {}
    pairs = [pair.partition("=") for pair in _NEXT_PAIR.split(text)]
    if not all(equals and re.fullmatch(r"[\w.-]+", key.strip()) for key, equals, _ in pairs):
        raise ValueError('is not a dict; write JSON, such as {"key": "value"}, or key=value pairs')
    return {key.strip(): item.strip() for key, _, item in pairs}
