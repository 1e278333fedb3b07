"""Validates an ``AppDef``, or the same as plain dicts."""

import copy
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field
from torchx.specs import AppDef, Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, limits, parsers
from airflow_torchx.models.job_spec import RESTART_POLICY
from airflow_torchx.models.validation import AnyDict, Count, Positive, Text, UnquotedError, parsed_by, secret, validate
from airflow_torchx.spec import roles

#: Fields that only one of TorchX's releases has. An app that was saved with the other holds them, empty.
_OF_ONE_RELEASE = ("base_image", "workspace", "overrides")


def read_app(value: object, default_name: str, field: str = "app") -> AppDef:
    """Return a validated copy of an app, which can be changed without touching the caller's."""
    if not isinstance(value, (AppDef, Mapping, str)):
        raise InvalidJob(f"{field} is {parsers.kind_of(value)}; pass an AppDef, or a dict with a name and roles")
    app = validate(_App, value, field)
    return AppDef(app.name or default_name, app.roles, app.metadata)


class _RoleFields(BaseModel, defer_build=True):
    """The fields of TorchX's ``Role``. Where one is None, the role keeps TorchX's default."""

    name: Text | None = None
    image: Text = ""
    entrypoint: Text | None = None
    args: roles.Arguments = []
    env: roles.Environment = {}
    num_replicas: Positive | None = None
    min_replicas: Positive | None = None
    max_retries: Count | None = None
    retry_policy: roles.Policy = "APPLICATION"
    resource: roles.AnyResource = Field(default_factory=roles.unset_resource)
    port_map: Annotated[dict[str, Count], BeforeValidator(collection_parsers.mapping)] | None = None
    metadata: AnyDict | None = None
    mounts: roles.Mounts | None = None


def _role(value: object) -> Role:
    given = _given_fields(Role, value)
    parsed = dict(_RoleFields.model_validate(given))
    policy = parsed.pop("retry_policy")
    # A site's subclass of Role keeps its class, and with it `pre_proc`.
    role = copy.copy(value) if isinstance(value, Role) else Role(name="worker", image="")
    role.min_replicas = None
    for key, item in ({key: given.get(key) for key in _OF_ONE_RELEASE} | parsed).items():
        if item is not None:
            setattr(role, key, item)
    roles.set_policy(role, roles.parse_policy(role.metadata.get(RESTART_POLICY) or policy))
    return role


def _role_list(value: object) -> list[Any]:
    items = collection_parsers.sequence(value)
    if items is None:
        raise ValueError(f"is {parsers.kind_of(value)}; write a list of roles")
    if len(items) > limits.REPLICAS:
        raise ValueError(f"has {len(items):,} roles, over the limit of {limits.REPLICAS:,} replicas; split it")
    return items


class _AppFields(BaseModel, defer_build=True):
    name: Text | None = None
    roles: Annotated[list[Annotated[Role, parsed_by(secret(_role))]], BeforeValidator(secret(_role_list))] = []
    metadata: AnyDict = {}


def _given_fields(cls: type, value: object) -> dict[str, Any]:
    """Return the fields of one of TorchX's dataclasses that an instance of it, or a dict, fills in."""
    names = [each.name for each in fields(cls)]
    given = (
        {name: getattr(value, name) for name in names} if isinstance(value, cls) else collection_parsers.mapping(value)
    )
    for key, item in given.items():
        if key not in names and (item or key not in _OF_ONE_RELEASE):
            remedy = f'write "resource": {{"{key}": ...}}' if key in roles.SIZES else parsers.suggestion(key, names)
            raise UnquotedError(f"is not a field of TorchX's {cls.__name__}; {remedy}", key)
    collection_parsers.check_nesting(given)
    return {key: item for key, item in given.items() if key in names and not parsers.is_blank(item)}


_App = Annotated[_AppFields, BeforeValidator(secret(partial(_given_fields, AppDef)))]
