"""Checks a role's image, mounts and devices, and plans its container."""

import logging
import posixpath
import re
from collections.abc import Sequence

from pydantic import Field, field_validator
from torchx.schedulers.devices import DEVICES
from torchx.specs import BindMount, DeviceMount, Role, VolumeMount

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.appdef import is_shell_name
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.options import Options
from airflow_torchx.models.validation import Boolean, Text
from airflow_torchx.runtime.containers.command import ENGINES, Container, Mount, is_file

log = logging.getLogger(__name__)

_REMEDY = 'set cfg["container_runtime"] to run in it'
_MAX_DEVICES = 1024


class ContainerOptions(Options):
    container_workdir: Text | None = Field(None, description="The folder in the image in which a replica starts")
    host_network: Boolean = Field(True, description="Whether a container shares the host's network")
    shm_size: Text | None = Field(
        None, description="The size of a container's own /dev/shm; by default, it has the host's"
    )

    @field_validator("shm_size")
    @classmethod
    def _as_size(cls, value: str) -> str:
        size = re.fullmatch(r"([1-9]\d*) ?(?:([kmg])(?:i?b)?|b)?", value.strip().lower())
        if not size:
            raise ValueError('is not a size; write "64m" or "8g"')
        return size[1] + (size[2] or "")

    @field_validator("container_workdir")
    @classmethod
    def _as_path(cls, value: str) -> str:
        if not value.startswith("/"):
            raise ValueError("is not an absolute path; start it with /")
        return value


def plan_container(role: Role, job: JobSpec, scheduler: str, options: Options) -> Container | None:
    """Return the role's container, or None if it runs on the host itself. Refuse what cannot be honoured."""
    runtime = options.container_runtime if role.image else None
    mounts = _mounts(role, runtime)
    if runtime is None:
        return None
    if runtime == "pyxis" and scheduler != "slurm":
        raise InvalidJob(f'cfg["container_runtime"]="pyxis" is a part of Slurm; on {scheduler}, choose another')
    settings = options if isinstance(options, ContainerOptions) else ContainerOptions.model_construct()
    _check_image(role.image, runtime)
    _check_settings(settings, job, runtime)
    for name in (*role.env, *job.secret_env):
        if not is_shell_name(name):
            raise InvalidJob(f"the variable {name!r} cannot be set in a container; use letters, digits and _")
    for name, port in role.port_map.items():
        if not 0 < port < 1 << 16:
            raise InvalidJob(f"port_map[{name!r}]={port} is not a port; write a number from 1 to 65535")
    return Container(
        runtime=runtime,
        image=role.image,
        mounts=mounts,
        workdir=settings.container_workdir,
        host_network=settings.host_network,
        ports=sorted(set(role.port_map.values())),
        shm_size=settings.shm_size,
        cpu=max(role.resource.cpu, 0),
        memory=max(role.resource.memMB, 0),
        inherit=list(options.inherit_env),
    )


def warn_of_unused(roles: Sequence[Role], options: Options, *, remedy: str = _REMEDY, devices: bool = True) -> None:
    """Warn about images, devices and options that have no effect. ``remedy`` is shown for an unused image."""
    runtime = options.container_runtime
    for role in roles:
        if role.image and not runtime:
            log.warning(
                "image=%r is not used, and the role %r runs on the host itself; %s", role.image, role.name, remedy
            )
        elif runtime and not role.image:
            log.info("The role %r has no image, so it runs on the host itself and not in %s", role.name, runtime)
        for name in [name for name in role.resource.devices if devices and name not in DEVICES]:
            advice = "ask the scheduler for it in cfg, and in a container add a device mount"
            log.warning("The device %r of the role %r is unknown, and is not passed on; %s", name, role.name, advice)
    if not (runtime and any(role.image for role in roles)):
        container_keys = ContainerOptions.model_fields.keys() - Options.model_fields.keys()
        for key in sorted(options.model_fields_set & container_keys):
            log.warning('cfg["%s"] is not used, as the job runs in no container', key)


def _check_image(image: str, runtime: str) -> None:
    if image.startswith("-") or re.search(r"[\0\r\n]", image) or (" " in image and not is_file(image)):
        raise InvalidJob(f'image={image!r} is not an image; write a name such as "ubuntu:24.04", or an absolute path')
    if runtime in ENGINES and (is_file(image) or "://" in image.removeprefix("docker://")):
        remedy = 'name one in a registry, or set cfg["container_runtime"]="apptainer"'
        raise InvalidJob(f"image={image!r} is not one that {runtime} can run; {remedy}")
    if runtime == "pyxis" and image.endswith(".sif"):
        raise InvalidJob(f"image={image!r} is Apptainer's; give pyxis a .sqsh file, or an image in a registry")


def _check_settings(settings: ContainerOptions, job: JobSpec, runtime: str) -> None:
    if settings.container_workdir and job.workdir not in (None, settings.container_workdir):
        raise InvalidJob('workdir and cfg["container_workdir"] name different folders; remove one of them')
    if runtime not in ENGINES and settings.shm_size:
        raise InvalidJob(f'cfg["shm_size"] cannot be honoured, as {runtime} shares the host\'s /dev/shm; remove it')
    if runtime not in ENGINES and not settings.host_network:
        raise InvalidJob(f'cfg["host_network"]=False cannot be honoured by {runtime}; remove it')
    if not settings.host_network and sum(role.num_replicas for role in job.app.roles) > 1:
        raise InvalidJob('with cfg["host_network"]=False, the replicas could not reach each other; remove it')


def _mounts(role: Role, runtime: str | None) -> list[Mount]:
    """Return the role's mounts and devices, or refuse one. With no runtime, only a path onto itself is allowed."""
    found: dict[str, Mount] = {}
    for asked in (*role.mounts, *_named_devices(role)):
        mount = _as_mount(asked)
        problem = _mount_problem(mount, runtime)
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


def _as_mount(mount: BindMount | VolumeMount | DeviceMount) -> Mount:
    target = posixpath.normpath(mount.dst_path)
    if isinstance(mount, DeviceMount):
        return Mount(kind="device", source=mount.src_path, target=target, access=mount.permissions)
    access = "r" if mount.read_only else "rw"
    if isinstance(mount, VolumeMount):
        return Mount(kind="volume", source=mount.src, target=target, access=access)
    return Mount(kind="bind", source=mount.src_path, target=target, access=access)


def _mount_problem(mount: Mount, runtime: str | None) -> str | None:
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
