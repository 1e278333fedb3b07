"""A role's mounts, and the devices of its named resource."""

from __future__ import annotations

import posixpath
import re

from torchx.schedulers.devices import DEVICES
from torchx.specs import BindMount, DeviceMount, Role, VolumeMount

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.runtime.containers.command import ENGINES, Mount

_MAX_DEVICES = 1024


def mounts_of(role: Role, runtime: str | None) -> list[Mount]:
    """Return the role's mounts and devices, or refuse one. With no runtime, only a path onto itself is allowed."""
    found: dict[str, Mount] = {}
    for asked in (*role.mounts, *_named_devices(role)):
        mount = _convert(asked)
        problem = _problem(mount, runtime)
        if found.setdefault(mount["target"], mount) != mount:
            problem = "another mount has the same destination; remove one of them"
        if problem:
            raise InvalidJob(f"the mount {asked} of the role {role.name!r} cannot be honoured: {problem}")
    return list(found.values())


def _named_devices(role: Role) -> list[DeviceMount]:
    for name, count in role.resource.devices.items():
        if name in DEVICES and count > _MAX_DEVICES:
            raise InvalidJob(f"devices[{name!r}]={count} is over the limit of {_MAX_DEVICES:,}; ask for one replica's")
    return [each for name, count in role.resource.devices.items() if name in DEVICES for each in DEVICES[name](count)]


def _convert(mount: BindMount | VolumeMount | DeviceMount) -> Mount:
    target = posixpath.normpath(mount.dst_path)
    if isinstance(mount, DeviceMount):
        return Mount(kind="device", source=mount.src_path, target=target, access=mount.permissions)
    access = "r" if mount.read_only else "rw"
    if isinstance(mount, VolumeMount):
        return Mount(kind="volume", source=mount.src, target=target, access=access)
    return Mount(kind="bind", source=mount.src_path, target=target, access=access)


def _problem(mount: Mount, runtime: str | None) -> str | None:
    kind, paths, writable = mount["kind"], mount["source"] + mount["target"], {"r", "w"} <= set(mount["access"])
    if runtime is None:
        is_identity = kind != "volume" and writable and posixpath.normpath(mount["source"]) == mount["target"]
        return (
            None if is_identity else 'there is no container; give an image and cfg["container_runtime"], or remove it'
        )
    if not mount["source"] or re.search(r"[\0\r\n]", paths):
        return "a path is empty or holds a line break; rename it"
    if not mount["target"].startswith("/") or mount["target"] == "/":
        return "its destination must be an absolute path below /"
    if kind == "volume" and runtime not in ENGINES:
        return f"{runtime} has no volumes; use a bind mount"
    if kind == "device" and not re.fullmatch("[rwm]{1,3}", mount["access"]):
        return "its permissions must be some of r, w and m"
    if kind == "device" and runtime not in ENGINES and not writable:
        return f"{runtime} cannot restrict a device; leave its permissions out"
    if runtime == "pyxis" and re.search("[,:]", paths):
        return "pyxis takes no comma or colon in a path; mount a link to it"
    if kind == "device" and runtime in ENGINES and ":" in paths:
        return f"{runtime} takes no colon in a device's path; name the device that it links to"
    return None
