"""Planning a role's container, and warning about container settings that go unused."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence

from torchx.schedulers.devices import DEVICES
from torchx.specs import Role

from airflow_torchx.backends.containers.mounts import mounts_of
from airflow_torchx.backends.containers.options import ContainerOptions
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.appdef import is_shell_name
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.options import Options
from airflow_torchx.runtime.containers.command import ENGINES, Container, is_file

log = logging.getLogger(__name__)

_REMEDY = 'set cfg["container_runtime"] to run in it'


def plan_container(role: Role, job: JobSpec, scheduler: str, options: Options) -> Container | None:
    """Return the role's container, or None if it runs on the host itself. Refuse what cannot be honoured."""
    runtime = options.container_runtime if role.image else None
    mounts = mounts_of(role, runtime)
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
        for key in sorted(
            options.model_fields_set & (ContainerOptions.model_fields.keys() - Options.model_fields.keys())
        ):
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
