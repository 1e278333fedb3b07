"""An ``AppDef``, or the same as plain dicts, as a new ``AppDef`` whose every value has its proper type."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from torchx.specs import AppDef, Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import limits, structured, typed
from airflow_torchx.models.job_spec import RESTART_POLICY
from airflow_torchx.spec import roles
from airflow_torchx.spec.mounts import mounts

#: Fields that only one of TorchX's releases has. An app that was saved with the other holds them, empty.
_OF_ONE_RELEASE = ("base_image", "workspace", "overrides")


def _ports(value: object) -> dict[str, int]:
    return {name: typed.count(port) for name, port in structured.mapping(value).items()}


_PARSERS: Mapping[str, Callable[[object], object]] = {
    "name": typed.text,
    "image": typed.text,
    "entrypoint": typed.text,
    "num_replicas": typed.positive,
    "min_replicas": typed.positive,
    "max_retries": typed.count,
    "port_map": _ports,
    "metadata": structured.mapping,
    "mounts": mounts,
}


def read_app(value: object, default_name: str, field: str = "app") -> AppDef:
    """Return a copy that can be changed without touching the caller's."""
    if not isinstance(value, (AppDef, Mapping, str)):
        raise InvalidJob(f"{field} is {typed.kind_of(value)}; pass an AppDef, or a dict with a name and roles")
    given = _fields(field, value, AppDef)
    typed.parse(field, given, structured.check_nesting, secret=True)
    listed = structured.sequence(given.get("roles", []))
    if listed is None:
        raise InvalidJob(f'{field}["roles"] is {typed.kind_of(given["roles"])}; write a list of roles')
    if len(listed) > limits.REPLICAS:
        raise InvalidJob(f"{field} has {len(listed):,} roles, over the limit of {limits.REPLICAS:,} replicas; split it")
    return AppDef(
        name=typed.parse(f'{field}["name"]', given.get("name", default_name), typed.text),
        roles=[_role(f'{field}["roles"][{index}]', role) for index, role in enumerate(listed)],
        metadata=typed.parse(f'{field}["metadata"]', given.get("metadata"), structured.mapping),
    )


def _role(field: str, value: object) -> Role:
    given = _fields(field, value, Role)
    typed.parse(field, given, structured.check_nesting, secret=True)
    # A site's subclass of Role keeps its class, and with it `pre_proc`.
    role = copy.copy(value) if isinstance(value, Role) else Role(name="worker", image="")
    role.image, role.min_replicas = "", None
    for key, item in given.items():
        if key in _PARSERS:
            setattr(role, key, typed.parse(f'{field}["{key}"]', item, _PARSERS[key]))
        elif key in _OF_ONE_RELEASE:
            setattr(role, key, item)
    role.args = roles.arguments(f'{field}["args"]', given.get("args"))
    role.env = roles.environment(f'{field}["env"]', given.get("env"))
    role.resource = roles.resource(f'{field}["resource"]', given.get("resource"))
    policy = role.metadata.get(RESTART_POLICY) or given.get("retry_policy", "APPLICATION")
    roles.set_policy(role, typed.parse(f'{field}["retry_policy"]', policy, roles.policy))
    return role


def _fields(field: str, value: object, cls: type) -> dict[str, Any]:
    """Return the fields that an object or a dict fills in."""
    names = [each.name for each in fields(cls)]
    if isinstance(value, cls):
        given = {name: getattr(value, name) for name in names}
    else:
        given = typed.parse(field, value, structured.mapping, secret=True)
    for key, item in given.items():
        if key not in names and (item or key not in _OF_ONE_RELEASE):
            remedy = f'write "resource": {{"{key}": ...}}' if key in roles.SIZES else typed.suggestion(key, names)
            raise InvalidJob(f'{field}["{key}"] is not a field of TorchX\'s {cls.__name__}; {remedy}')
    return {key: item for key, item in given.items() if key in names and not typed.is_blank(item)}
