"""What the task log says about a job's images and devices."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from torchx.specs import Role

from airflow_torchx.backends.containers.mounts import unknown_devices
from airflow_torchx.backends.containers.options import ContainerOptions
from airflow_torchx.models.options import Options

log = logging.getLogger(__name__)

_REMEDY = 'set cfg["container_runtime"] to run in it'


def announce(roles: Sequence[Role], options: Options, *, remedy: str = _REMEDY, devices: bool = True) -> None:
    """Warn of all that is asked for and will have no effect. ``remedy`` is for an image that will not be used."""
    runtime = options.container_runtime
    for role in roles:
        if role.image and not runtime:
            log.warning(
                "image=%r is not used, and the role %r runs on the host itself; %s", role.image, role.name, remedy
            )
        elif runtime and not role.image:
            log.info("The role %r has no image, so it runs on the host itself and not in %s", role.name, runtime)
        for name in unknown_devices(role) if devices else ():
            advice = "ask the scheduler for it in cfg, and in a container add a device mount"
            log.warning("The device %r of the role %r is unknown, and is not passed on; %s", name, role.name, advice)
    if not (runtime and any(role.image for role in roles)):
        for key in sorted(
            options.model_fields_set & (ContainerOptions.model_fields.keys() - Options.model_fields.keys())
        ):
            log.warning('cfg["%s"] is not used, as the job runs in no container', key)
