"""Each container runtime's command line. These functions are pure, and keep the job's variables off the line."""

from __future__ import annotations

import csv
import io
import re
from typing import NamedTuple, TypedDict

#: The runtimes whose containers have names, volumes and networks, and outlive the command that started them.
ENGINES = ("docker", "podman")


class Mount(TypedDict):
    #: ``bind``, ``volume`` or ``device``.
    kind: str
    source: str
    target: str
    #: ``r`` or ``rw``; a device may also have ``m``.
    access: str


class Container(TypedDict):
    """A role's container, as the plan stores it."""

    runtime: str
    image: str
    mounts: list[Mount]
    workdir: str | None
    host_network: bool
    ports: list[int]
    shm_size: str | None
    #: 0 where the role names none. Memory is in MiB.
    cpu: int
    memory: int
    #: Patterns of more of the host's variables that go inside.
    inherit: list[str]


class Instance(NamedTuple):
    """What only the node knows about one run of a container."""

    name: str
    uid: int
    #: The user's own group first.
    groups: list[int]
    gpus: list[str]
    #: On Slurm, the options that put a step on the supervisor's node.
    step_options: list[str]
    #: The names of the host's variables that such a step gets.
    exported: list[str]


def command_line(container: Container, instance: Instance, script: list[str]) -> list[str]:
    """Return the command that runs ``/bin/sh`` with these arguments in the container, with its input left open."""
    runtimes = {"docker": _docker, "podman": _podman, "apptainer": _apptainer, "pyxis": _pyxis}
    return runtimes[container["runtime"]](container, instance, script)


def is_file(image: str) -> bool:
    """Return whether an image is a path, as opposed to a name in a registry."""
    has_file_suffix = image.endswith((".sif", ".simg", ".sqsh", ".img")) and ":" not in image
    return has_file_suffix or image.startswith(("/", ".", "~"))


def _docker(container: Container, instance: Instance, script: list[str]) -> list[str]:
    args = [f"--user={instance.uid}:{instance.groups[0]}", *(f"--group-add={each}" for each in instance.groups[1:])]
    # The daemon starts the container outside the scheduler's limits.
    if container["cpu"]:
        args.append(f"--cpus={container['cpu']}")
    if container["memory"]:
        args.append(f"--memory={container['memory']}m")
    if instance.gpus:
        args.append(f'--gpus="device={",".join(instance.gpus)}"')
    return _engine(container, instance, args, script)


def _podman(container: Container, instance: Instance, script: list[str]) -> list[str]:
    args = ["--userns=keep-id", "--group-add=keep-groups"] if instance.uid else []
    args += [f"--user={instance.uid}:{instance.groups[0]}", "--security-opt=label=disable"]
    args += [f"--device=nvidia.com/gpu={gpu}" for gpu in instance.gpus]
    return _engine(container, instance, args, script)


def _engine(container: Container, instance: Instance, options: list[str], script: list[str]) -> list[str]:
    args = [container["runtime"], "run", "--rm", "--init", "--interactive", f"--name={instance.name}"]
    # The engine's own copy of the output would not be redacted.
    args += ["--log-driver=none", *options]
    if not instance.gpus:  # NVIDIA's images ask for all of them.
        args.append("--env=NVIDIA_VISIBLE_DEVICES=void")
    args += ["--network=host"] if container["host_network"] else [f"--publish={n}:{n}" for n in container["ports"]]
    args.append(f"--shm-size={container['shm_size']}" if container["shm_size"] else "--ipc=host")
    for mount in container["mounts"]:
        device = f"--device={mount['source']}:{mount['target']}:{mount['access']}"
        args.append(device if mount["kind"] == "device" else _mount(mount["kind"], mount))
    return [*args, "--entrypoint=/bin/sh", _without_scheme(container["image"]), *script]


def _apptainer(container: Container, instance: Instance, script: list[str]) -> list[str]:
    image = container["image"]
    if not (is_file(image) or re.match(r"\w+://|(docker|oci)-(archive|daemon):", image)):
        image = f"docker://{image}"
    # Without --no-eval, it runs any $(...) that it finds in a variable.
    args = ["apptainer", "exec", "--no-eval", "--cleanenv", "--pwd=/", *(["--nv"] if instance.gpus else [])]
    return [*args, *(_mount("bind", mount) for mount in container["mounts"]), image, "/bin/sh", *script]


def _pyxis(container: Container, instance: Instance, script: list[str]) -> list[str]:
    image = _without_scheme(container["image"])
    if not is_file(image) and "#" not in image:  # Enroot ends a registry's name with a #.
        image = re.sub(r"^([^/]*[.:][^/]*|localhost)/", r"\1#", image)
    mounts = [
        f"{each['source']}:{each['target']}{'' if 'w' in each['access'] else ':ro'}" for each in container["mounts"]
    ]
    for_gpus = ["NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"]
    return [
        *("srun", "--overlap", "--nodes=1", "--ntasks=1", *instance.step_options, "--cpu-bind=none"),
        f"--export={','.join([*instance.exported, *for_gpus])}",
        *("--quiet", f"--container-image={image}", f"--container-mounts={','.join(mounts)}"),
        *(f"--container-env={','.join(for_gpus)}", "--no-container-entrypoint", "/bin/sh", *script),
    ]


def _mount(kind: str, mount: Mount) -> str:
    fields = [f"type={kind}", f"source={mount['source']}", f"destination={mount['target']}"]
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields if "w" in mount["access"] else [*fields, "readonly"])
    return f"--mount={line.getvalue()}"


def _without_scheme(image: str) -> str:
    return re.sub("^docker://", "", image)
