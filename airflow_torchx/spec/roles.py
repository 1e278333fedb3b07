"""Field types for the parts of a role: its args, env, resource, mounts and restart policy."""

import copy
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, model_validator
from torchx import specs
from torchx.specs import BindMount, DeviceMount, Resource, RetryPolicy, Role, VolumeMount

from airflow_torchx.models import collection_parsers, limits, parsers
from airflow_torchx.models.job_spec import RESTART_POLICY
from airflow_torchx.models.validation import AnyDict, Count, Megabytes, Positive, UnquotedError, parsed_by, secret

SIZES = ("cpu", "gpu", "memMB")
#: A size that is left to the site, as TorchX writes it.
UNSET = -1

Mount = BindMount | VolumeMount | DeviceMount

_MOUNT_KEYS = {
    "type": "type",
    **dict.fromkeys(("src", "source", "src_path"), "src"),
    **dict.fromkeys(("dst", "destination", "target", "dst_path"), "dst"),
    **dict.fromkeys(("readonly", "read_only", "ro"), "readonly"),
    **dict.fromkeys(("perm", "permissions"), "perm"),
}
_MOUNT_EXAMPLE = '"type=bind,src=/data,dst=/data,readonly"'

parse_policy = parsers.choice("APPLICATION", "REPLICA", "HOT_SPARE", "ROLE")


class Sizes(BaseModel, defer_build=True):
    """The sizes in a dict, whose keys may be in any case."""

    cpu: Positive = UNSET
    gpu: Count = UNSET
    memMB: Megabytes = UNSET

    @model_validator(mode="before")
    @classmethod
    def _by_field_name(cls, value: object) -> dict[str, object]:
        names, given = {name.lower(): name for name in cls.model_fields}, {}
        for key, item in secret(collection_parsers.mapping)(value).items():
            name = names.get(key.strip().lower())
            if name is None:
                raise UnquotedError(f"is not a size; {parsers.suggestion(key, SIZES)}", key)
            # TorchX's own resources say 0 or -1 for a size that they do not ask for.
            if not parsers.is_blank(item) and item not in ((UNSET,) if name == "gpu" else (UNSET, 0)):
                given[name] = item
        return given


class _ResourceFields(Sizes):
    capabilities: AnyDict = {}
    devices: Annotated[dict[str, Count], BeforeValidator(collection_parsers.mapping)] = {}
    tags: AnyDict = {}


def unset_resource() -> Resource:
    return Resource(UNSET, UNSET, UNSET)


def set_policy(role: Role, name: str) -> None:
    """Give the role a restart policy, also one that the installed TorchX has no name for."""
    role.metadata = {key: value for key, value in role.metadata.items() if key != RESTART_POLICY}
    if name in RetryPolicy.__members__:
        role.retry_policy = RetryPolicy[name]
    else:
        role.metadata[RESTART_POLICY] = name


def _resource(value: object) -> Resource:
    """Parse the name of a resource, a ``Resource``, or the same as a dict."""
    if isinstance(value, Resource):
        return replace(value, **dict(Sizes.model_validate({name: getattr(value, name) for name in SIZES})))
    if not isinstance(value, str) or value.lstrip().startswith("{"):
        return Resource(**{name: item for name, item in _ResourceFields.model_validate(value) if name != "tags"})
    try:
        return copy.deepcopy(specs.resource(h=value.strip()))
    except KeyError as error:
        raise ValueError(f"is not a named resource. {error.args[0].partition('`. ')[2]}") from None


def _argument_list(value: object) -> list[Any]:
    """Return a program's arguments. One string is never split, as its quotes and spaces may be meant."""
    items = [] if value is None or value == "" else collection_parsers.sequence(value)
    if items is None:
        if isinstance(value, (Mapping, set, frozenset)) or (isinstance(value, str) and value.split(maxsplit=1)[1:]):
            raise ValueError(f'is {parsers.kind_of(value)}; write a list, such as ["--epochs", "10"]')
        items = [value]
    _refuse_huge(items)
    return items


def _variables(value: object) -> dict[str, Any]:
    variables = collection_parsers.mapping(value)
    _refuse_huge(variables.values())
    return variables


def _refuse_huge(words: Collection[object]) -> None:
    """Refuse what is far past the limit, before time is spent on it. ``appdef.check`` has the exact count."""
    if sum(9 + (len(word) if isinstance(word, str) else 0) for word in words) > 2 * limits.COMMAND_BYTES:
        limit = limits.size_text(limits.COMMAND_BYTES)
        raise ValueError(f"is over the limit of {limit}; put the data in a file, and pass its path")


def _mounts(value: object) -> list[Mount]:
    """Parse TorchX's mounts, dicts or strings. A source's ``~`` is kept, as it means the home on the cluster."""
    items = collection_parsers.sequence(value)
    described: list[dict[str, object]] = []
    for item in [value] if items is None else items:
        if isinstance(item, str):
            _add_mount_options(item, described)
        elif isinstance(item, Mapping | Mount):
            given = item if isinstance(item, Mapping) else asdict(item)
            # Of TorchX's classes as dicts, only their fields tell which one is meant.
            kind = "device" if "permissions" in given else "bind" if "src_path" in given else None
            described.append({"type": kind or ("volume" if "dst_path" in given else None), **_mount_options(given)})
        else:
            raise ValueError(f"holds {parsers.kind_of(item)}; write a BindMount, or {_MOUNT_EXAMPLE}")
    return [_mount(options) for options in described]


def _add_mount_options(text: str, described: list[dict[str, object]]) -> None:
    """Read one string. As for ``torchx run``, it may hold several mounts, or one option of the mount before it."""
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    options = [_mount_options({key: setting if equals else True}) for key, equals, setting in pairs]
    if sum("type" in option for option in options) == 1:  # Docker takes the type anywhere.
        options.sort(key=lambda option: "type" not in option)
    for option in options:
        if "type" in option:
            described.append({})
        if not described or option.keys() & described[-1].keys():
            raise ValueError(f"has a mount with no type; write {_MOUNT_EXAMPLE}")
        described[-1].update(option)


def _mount_options(given: Mapping[str, object]) -> dict[str, object]:
    for key in given:
        if str(key).strip().lower() not in _MOUNT_KEYS:
            raise ValueError(f"has the unknown option {key!r}; write {_MOUNT_EXAMPLE}")
    return {_MOUNT_KEYS[key.strip().lower()]: value for key, value in given.items()}


def _mount(options: Mapping[str, object]) -> Mount:
    kind, source = (parsers.text(options.get(key) or "") for key in ("type", "src"))
    kind = kind.lower()
    if kind not in ("bind", "volume", "device"):
        raise ValueError(f"has a mount of type {kind!r}; use bind, volume or device, as in {_MOUNT_EXAMPLE}")
    target = parsers.text(options.get("dst") or (source if kind == "device" else ""))
    if not (source and target.startswith("/")):
        raise ValueError(f"has a mount without a src and an absolute dst; write {_MOUNT_EXAMPLE}")
    if ("readonly" if kind == "device" else "perm") in options:
        raise ValueError("mixes up two options; write perm=r for a device, and readonly for any other mount")
    if kind == "device":
        permissions = str(options.get("perm", "rwm")).strip()
        if not re.fullmatch("[rwm]{1,3}", permissions):
            raise ValueError(f"has the permissions {permissions!r}; write some of the letters r, w and m")
        return DeviceMount(source, target, permissions)
    read_only = parsers.boolean(options.get("readonly", False))
    return BindMount(source, target, read_only) if kind == "bind" else VolumeMount(source, target, read_only)


_Argument = Annotated[str, parsed_by(secret(collection_parsers.argument))]
Arguments = Annotated[list[_Argument], BeforeValidator(secret(_argument_list))]
Environment = Annotated[dict[str, _Argument], BeforeValidator(secret(_variables))]
AnyResource = Annotated[Resource, parsed_by(_resource)]
Mounts = Annotated[list[Mount], parsed_by(_mounts)]
Policy = Annotated[str, parsed_by(parse_policy)]
