"""The parts of a role: args, env, size and restarts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from torchx import specs
from torchx.specs import Resource, RetryPolicy, Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import limits, structured, typed
from airflow_torchx.models.job_spec import RESTART_POLICY

SIZES: Mapping[str, Callable[[object], int]] = {"cpu": typed.positive, "gpu": typed.count, "memMB": typed.megabytes}
#: A size that is left to the site, as TorchX writes it.
UNSET = -1

policy = typed.choice("APPLICATION", "REPLICA", "HOT_SPARE", "ROLE")


def arguments(field: str, value: object) -> list[str]:
    """Read a program's arguments. One string is never split: its quotes and spaces may be meant."""
    if value is None or value == "":
        return []
    items = structured.sequence(value)
    if items is None:
        if isinstance(value, (Mapping, set, frozenset)) or (isinstance(value, str) and _has_words(value)):
            raise InvalidJob(f'{field} is {typed.kind_of(value)}; write a list, such as ["--epochs", "10"]')
        items = [value]
    _refuse_at_a_glance(field, items)
    return [_argument(f"{field}[{index}]", item) for index, item in enumerate(items)]


def environment(field: str, value: object) -> dict[str, str]:
    variables = typed.parse(field, value, structured.mapping, secret=True)
    _refuse_at_a_glance(field, variables.values())
    return {name: _argument(f'{field}["{name.partition("=")[0]}"]', item) for name, item in variables.items()}


def sizes(field: str, values: Mapping[str, object]) -> dict[str, int]:
    """Read ``cpu``, ``gpu`` and ``memMB`` from a dict. Those that it leaves out are left out."""
    names = {name.lower(): name for name in SIZES}
    result = {}
    for key, value in values.items():
        name = names.get(key.strip().lower())
        if name is None:
            raise InvalidJob(f'{field}["{key}"] is not a size; {typed.suggestion(key, SIZES)}')
        # TorchX's own resources say 0 or -1 for a size that they do not ask for.
        if not typed.is_blank(value) and value not in ((UNSET,) if name == "gpu" else (UNSET, 0)):
            result[name] = typed.parse(f'{field}["{key}"]', value, SIZES[name])
    return result


def resource(field: str, value: object) -> Resource:
    """Read the name of a resource, a ``Resource``, or the same as a dict."""
    if isinstance(value, Resource):
        return resized(value, dict.fromkeys(SIZES, UNSET) | sizes(field, {key: getattr(value, key) for key in SIZES}))
    if typed.is_blank(value):
        return Resource(UNSET, UNSET, UNSET)
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        return _named_resource(field, value.strip())
    values = typed.parse(field, value, structured.mapping)
    extras = {
        key: typed.parse(f'{field}["{key}"]', values.pop(key, None), structured.mapping)
        for key in ("capabilities", "devices", "tags")
    }
    devices = {
        name: typed.parse(f'{field}["devices"]["{name}"]', amount, typed.count)
        for name, amount in extras["devices"].items()
    }
    size = dict.fromkeys(SIZES, UNSET) | sizes(field, values)
    return Resource(**size, capabilities=extras["capabilities"], devices=devices)


def resized(original: Resource, changes: Mapping[str, Any]) -> Resource:
    return replace(original, **changes)


def set_policy(role: Role, name: str) -> None:
    """Give the role a restart policy, also one that the installed TorchX has no name for."""
    role.metadata = {key: value for key, value in role.metadata.items() if key != RESTART_POLICY}
    if name in RetryPolicy.__members__:
        role.retry_policy = RetryPolicy[name]
    else:
        role.metadata[RESTART_POLICY] = name


def _named_resource(field: str, name: str) -> Resource:
    try:
        return copy.deepcopy(specs.resource(h=name))
    except KeyError as error:
        raise InvalidJob(f"{field}={name!r} is not a named resource. {error.args[0].partition('`. ')[2]}") from None


def _argument(field: str, value: object) -> str:
    return typed.parse(field, value, structured.argument, secret=True)


def _refuse_at_a_glance(field: str, words: Collection[object]) -> None:
    """Spend no time on what is far past the limit. ``appdef.check`` has the exact count."""
    if sum(9 + (len(word) if isinstance(word, str) else 0) for word in words) > 2 * limits.COMMAND_BYTES:
        raise InvalidJob(
            f"{field} is over the limit of {limits.size_text(limits.COMMAND_BYTES)}; "
            "put the data in a file, and pass its path"
        )


def _has_words(text: str) -> bool:
    return len(text.split(maxsplit=1)) > 1
