"""Parses mounts: TorchX's objects, the same as dicts, or its ``type=bind,src=...,dst=...`` strings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated

from torchx.specs import BindMount, DeviceMount, VolumeMount

from airflow_torchx.models import structured, typed
from airflow_torchx.models.validation import parsed_by

Mount = BindMount | VolumeMount | DeviceMount

_KEYS = {
    "type": "type",
    **dict.fromkeys(("src", "source", "src_path"), "src"),
    **dict.fromkeys(("dst", "destination", "target", "dst_path"), "dst"),
    **dict.fromkeys(("readonly", "read_only", "ro"), "readonly"),
    **dict.fromkeys(("perm", "permissions"), "perm"),
}
_EXAMPLE = '"type=bind,src=/data,dst=/data,readonly"'


def _mounts(value: object) -> list[Mount]:
    """Parse a list of mounts. A source's ``~`` is kept, as it means the home on the cluster."""
    items = structured.sequence(value)
    described: list[dict[str, object]] = []
    for item in [value] if items is None else items:
        if isinstance(item, str):
            _add_options(item, described)
        elif isinstance(item, Mapping | Mount):
            given = item if isinstance(item, Mapping) else asdict(item)
            # Of TorchX's classes as dicts, only their fields tell which one is meant.
            kind = "device" if "permissions" in given else "bind" if "src_path" in given else None
            described.append({"type": kind or ("volume" if "dst_path" in given else None), **_options(given)})
        else:
            raise ValueError(f"holds {typed.kind_of(item)}; write a BindMount, or {_EXAMPLE}")
    return [_mount(options) for options in described]


Mounts = Annotated[list[Mount], parsed_by(_mounts)]


def _add_options(text: str, described: list[dict[str, object]]) -> None:
    """Read one string. As for ``torchx run``, it may hold several mounts, or one option of the mount before it."""
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    options = [_options({key: setting if equals else True}) for key, equals, setting in pairs]
    if sum("type" in option for option in options) == 1:  # Docker takes the type anywhere.
        options.sort(key=lambda option: "type" not in option)
    for option in options:
        if "type" in option:
            described.append({})
        if not described or option.keys() & described[-1].keys():
            raise ValueError(f"has a mount with no type; write {_EXAMPLE}")
        described[-1].update(option)


def _options(given: Mapping[str, object]) -> dict[str, object]:
    for key in given:
        if str(key).strip().lower() not in _KEYS:
            raise ValueError(f"has the unknown option {key!r}; write {_EXAMPLE}")
    return {_KEYS[key.strip().lower()]: value for key, value in given.items()}


def _mount(options: Mapping[str, object]) -> Mount:
    kind, source = (typed.text(options.get(key) or "") for key in ("type", "src"))
    kind = kind.lower()
    if kind not in ("bind", "volume", "device"):
        raise ValueError(f"has a mount of type {kind!r}; use bind, volume or device, as in {_EXAMPLE}")
    target = typed.text(options.get("dst") or (source if kind == "device" else ""))
    if not (source and target.startswith("/")):
        raise ValueError(f"has a mount without a src and an absolute dst; write {_EXAMPLE}")
    if ("readonly" if kind == "device" else "perm") in options:
        raise ValueError("mixes up two options; write perm=r for a device, and readonly for any other mount")
    if kind == "device":
        permissions = str(options.get("perm", "rwm")).strip()
        if not re.fullmatch("[rwm]{1,3}", permissions):
            raise ValueError(f"has the permissions {permissions!r}; write some of the letters r, w and m")
        return DeviceMount(source, target, permissions)
    read_only = typed.boolean(options.get("readonly", False))
    return BindMount(source, target, read_only) if kind == "bind" else VolumeMount(source, target, read_only)
