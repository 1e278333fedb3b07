"""Turns ``each`` into a job's ``Sweep``, and refuses what cannot work."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from airflow_torchx.backends import NATIVE_SCHEDULERS
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, limits, parsers
from airflow_torchx.models.job_spec import JobSpec, NoItems, Sweep, restart_policy
from airflow_torchx.runtime import macros
from airflow_torchx.spec.params import JobParams

_SETS_SHELL_VARIABLE = re.compile(r"\b(?:for|select)\s+item\b|\bread\b[^;|&\n]{0,200}\sitem\b|(?:^|[\s;&|(])item=")
_PASS_A_PATH = "put the data in files, and make their paths the items"


def with_items(spec: JobSpec, params: JobParams, scheduler: str) -> JobSpec:
    """Return the job as a sweep if the params have ``each``."""
    if params.each is None:
        if params.allow_failures and params.set_explicitly("allow_failures") and not spec.array:
            raise InvalidJob("allow_failures counts the items of each or of an array; give each too, or remove it")
        if params.entrypoint:
            check_item_macros(None, [params.entrypoint, *(params.args or ()), *(params.env or {}).values()])
        return spec
    if scheduler not in NATIVE_SCHEDULERS:
        raise InvalidJob(f"each works on local, slurm, lsf and ray; on {scheduler}, map the task with .expand()")
    if restart_policy(spec.app.roles[0]) == "HOT_SPARE":
        raise InvalidJob("restart_policy='HOT_SPARE' would leave replicas idle under each; keep only min_replicas")
    return replace(spec, each=Sweep(_as_json(_items(params.each)), params.allow_failures or 0))


def fit_to_items(spec: JobSpec) -> JobSpec:
    """Check the launched command against the items, and ask for no more replicas than there are items."""
    if spec.each is None:
        return spec
    (role,), count = spec.app.roles, len(spec.each.items)
    if not count:
        raise NoItems("each is empty, so there is nothing to submit")
    check_item_macros(spec.each, map(macros.unescape, (role.entrypoint, *role.args, *role.env.values())))
    fewest = role.min_replicas and min(role.min_replicas, count)
    role = replace(role, num_replicas=min(role.num_replicas, count), min_replicas=fewest)
    return replace(spec, app=replace(spec.app, roles=[role]))


def check_item_macros(sweep: Sweep | None, texts: Iterable[str]) -> None:
    """Raise ``InvalidJob`` unless every item has a value for each ``${item}`` and ``${item.KEY}`` in the texts."""
    if sweep is None:
        for text in texts:
            if (macro := macros.ITEM.search(text)) and not _SETS_SHELL_VARIABLE.search(text):
                remedy = "give each a list, or write $item for a shell's own variable"
                raise InvalidJob(f"{macro[0]} has no value without each; {remedy}")
        return
    keys = sorted({key for text in texts for key in macros.ITEM.findall(text) if key})
    for index, line in enumerate(sweep.items):
        if keys or "\\u0000" in line:
            _check_item(f"each[{index}]", json.loads(line), keys)


def _items(each: object) -> list[Any]:
    if isinstance(each, range):
        each = each[: limits.ITEMS + 1]
    items = collection_parsers.sequence(each.tolist() if hasattr(each, "tolist") else each)
    if items is None:
        is_set = isinstance(each, set | frozenset)
        remedy = "pass sorted(...), as its order must not change" if is_set else "pass a list, such as [0.1, 0.01]"
        raise InvalidJob(f"each is {parsers.kind_of(each)}; {remedy}")
    if len(items) > limits.ITEMS:
        remedy = "give each item a batch of the work, or split the list over several tasks"
        raise InvalidJob(f"each is over the limit of {limits.ITEMS:,} items; {remedy}")
    return items


def _as_json(items: list[Any]) -> tuple[str, ...]:
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain)
    lines, total = [], 0
    for index, item in enumerate(items):
        try:
            collection_parsers.check_nesting(item)
            lines.append(encoder.encode(item))
            size = len(lines[-1].encode())
        except (TypeError, ValueError) as error:
            raise InvalidJob(f"each[{index}] is not JSON ({error}); pass text, numbers, lists and dicts") from None
        total += size
        for name, used, limit in ((f"each[{index}]", size, limits.ITEM_BYTES), ("each", total, limits.EACH_BYTES)):
            if used > limit:
                raise InvalidJob(f"{name} is over the limit of {limits.size_text(limit)}; {_PASS_A_PATH}")
    return tuple(lines)


def _plain(value: object) -> object:
    """Return NumPy's values as Python's, and paths and dates as the text that they are in ``args``."""
    try:
        return value.tolist() if hasattr(value, "tolist") else collection_parsers.argument(value)
    except ValueError:
        raise TypeError(f"it holds {parsers.kind_of(value)}") from None


def _check_item(name: str, item: object, keys: list[str]) -> None:
    values = [item]
    for key in keys:
        if not isinstance(item, dict):
            raise InvalidJob(f"{name} is {parsers.kind_of(item)}, and ${{item.{key}}} needs a dict; write ${{item}}")
        if key not in item:
            remedy = f"add it, or {parsers.suggestion(key, item)}" if item else "add it"
            raise InvalidJob(f"{name} lacks the key {key!r}, which ${{item.{key}}} asks for; {remedy}")
        values.append(item[key])
    if any(isinstance(value, str) and "\0" in value for value in values):
        raise InvalidJob(f"{name} holds a NUL character, which no program can be given; encode it, in base64 say")
