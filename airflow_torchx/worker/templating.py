"""Templates and XComArgs at any depth of a task's arguments, with all other text left exactly as it is."""

import copy
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import jinja2
from airflow.sdk import Context, ObjectStoragePath
from jinja2.nativetypes import NativeEnvironment

from airflow_torchx._compat.operator import ResolveMixin
from airflow_torchx._compat.storage import address_of
from airflow_torchx.models import limits, parsers

#: Jinja would turn a CR into LF, and take bash's ``${#list[@]}`` for a comment. Unicode's noncharacters stand in.
_STAND_INS = {"\r": "\ufdd0", "${#": "\ufdd1"}
#: A tag, with the white space that its dashes strip; or something fragile outside of one.
_TAG_OR_FRAGILE = re.compile(r"((?:(?<!\s)\s*\{[{%]-|\{[{%]).*?(?:-[}%]\}\s*|[}%]\}|\Z))|\r|\$\{#", re.DOTALL)


class TooDeep(ValueError):
    pass


def references(value: object) -> list[ResolveMixin]:
    """Return the XComArgs in a value, also those inside an AppDef or a launcher, where Airflow does not look."""
    found: list[ResolveMixin] = []

    def note(leaf: object) -> object:
        if isinstance(leaf, ResolveMixin):
            found.append(leaf)
        return leaf

    with suppress(TooDeep):  # Rendering reports it, which fails one task and not the whole DAG file.
        rebuilt(value, note)
    return found


def rendered(value: object, context: Context, environment: jinja2.Environment) -> Any:
    """Return a copy with templates rendered and XComArgs resolved. What an XCom holds is never taken for a template."""

    def render(leaf: object) -> object:
        if isinstance(leaf, ResolveMixin):
            return _eager(leaf.resolve(context))
        if isinstance(leaf, ObjectStoragePath):
            leaf = address_of(leaf)
        if isinstance(leaf, str | PurePath) and parsers.is_template(str(leaf)):
            return _render_text(str(leaf), context, environment)
        return leaf

    return rebuilt(value, render)


def rebuilt(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return a copy with each leaf changed. The original is shared by the DAG's other tasks, and stays as it is."""
    if depth > limits.NESTING:
        raise TooDeep(f"is nested deeper than {limits.NESTING} levels, or holds itself; flatten it")
    if isinstance(value, ResolveMixin):
        return change(value)
    if isinstance(value, Mapping):
        return {key: rebuilt(item, change, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(rebuilt(item, change, depth + 1) for item in value)
    names = _fields_of(value)
    if not names:
        return change(value)
    twin = copy.copy(value)
    for name in names:
        object.__setattr__(twin, name, rebuilt(getattr(value, name), change, depth + 1))  # It may be frozen.
    return twin


def _fields_of(value: object) -> Collection[str]:
    if isinstance(value, type):
        return ()
    declared: Collection[str] | None = getattr(value, "template_fields", None)
    if declared is not None:
        return declared
    return [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else ()


def _eager(value: object) -> object:
    """Return a lazy sequence as a list. A mapped task's output is one, as is that of ``.map`` or ``.zip``."""
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple) else value


def _render_text(text: str, context: Context, environment: jinja2.Environment) -> object:
    source = _TAG_OR_FRAGILE.sub(lambda match: match[1] or _STAND_INS[match[0]], text)
    template = environment.overlay(keep_trailing_newline=True).from_string(source)
    parts: Iterable[object] = template.generate(context)
    first, *rest = [*parts] or [""]
    # Native mode hands over a lone object. Its guessing at text, which turns "1.10" into 1.1, is left out.
    if isinstance(environment, NativeEnvironment) and not rest and not isinstance(first, str | jinja2.Undefined):
        return first
    result = "".join(map(str, (first, *rest)))
    for fragile, stand_in in _STAND_INS.items():
        result = result.replace(stand_in, fragile) if fragile in text else result
    return result
