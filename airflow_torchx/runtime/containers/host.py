"""The host's folders, GPUs and variables that a container gets."""

from __future__ import annotations

import os
import re

from airflow_torchx.runtime import remote_ops
from airflow_torchx.runtime.containers.command import ENGINES, Container, Instance, Mount, is_file
from airflow_torchx.runtime.plan import Plan, RolePlan, slot_roles
from airflow_torchx.runtime.replica.launch import Launch
from airflow_torchx.runtime.venvs.host import paths_to_mount

#: The variables that go inside. None holds a path, as the host's paths would be wrong in an image.
_INHERITED = ["USER", "LOGNAME", "TZ", "SLURM_*", "SLURMD_NODENAME", "LSB_*", "PET_SIGNALS_TO_HANDLE"]
#: What enroot reads in order to pull and start an image. Pyxis hands it the step's variables, and the container too.
_FOR_ENROOT = [
    *("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "XDG_*", "KRB5CCNAME", "*_proxy", "*_PROXY"),
    *("ENROOT_*", "PYXIS_*", "NVIDIA_*", "MELLANOX_*"),
]
#: As a ``workdir``, these mean the image's folder, though the host has one of that name.
_IN_EVERY_IMAGE = re.compile(r"/[^/]*$|/(usr|etc|lib|bin)/")


def localize(container: Container, launch: Launch, plan: Plan) -> Container:
    """Return the container with this host's paths, and with the job's own folders mounted at the same paths."""
    start = launch.cwd if os.path.isdir(launch.cwd) else launch.folder

    def absolute(path: str) -> str:
        return os.path.normpath(os.path.join(start, os.path.expanduser(path)))

    mounts = [mount.copy() for mount in container["mounts"]]
    for mount in mounts:
        mount["source"] = mount["source"] if mount["kind"] == "volume" else absolute(mount["source"])
    # An input's own name may hold a colon, which ends a path for pyxis. A mounted output could not be replaced.
    for folder in sorted(set(map(os.path.dirname, plan["inputs"].values()))):
        mounts.append(Mount(kind="bind", source=folder, target=folder, access="r"))
    job_folders = [launch.job_folder, launch.checkpoint_dir]
    job_folders += (path.rsplit("/", 2)[0] for path in plan["outputs"].values())
    if plan["workspace"]:
        job_folders.append(plan["workspace"]["copy"])
    if plan["requirements"]:
        job_folders += paths_to_mount(plan["requirements"])
    in_image = container["workdir"] or (plan["workdir"] and _IN_EVERY_IMAGE.match(absolute(launch.cwd)))
    if os.path.isdir(launch.cwd) and not in_image and not _is_below(launch.cwd, [each["target"] for each in mounts]):
        job_folders.append(launch.cwd)
    for path in sorted({os.path.abspath(path) for path in job_folders}):
        # Below another mount, a folder needs one of its own unless that one keeps the host's paths.
        above = [each for each in mounts if _is_below(path, [each["target"]])]
        nearest = max(above, key=lambda each: len(each["target"]), default=None)
        if not nearest or (nearest["target"] != path and nearest != _identity_mount(nearest["target"])):
            mounts.append(_identity_mount(path))

    here, image = container.copy(), container["image"]
    here["mounts"] = sorted(mounts, key=lambda mount: mount["target"].count("/"))  # A parent would hide its child.
    here["cpu"] = min(container["cpu"], os.cpu_count() or 1)
    if container["runtime"] not in ENGINES and (is_file(image) or os.path.isdir(absolute(f"{image}/bin"))):
        here["image"] = absolute(image)
    return here


def new_instance(container: Container, plan: Plan, role: RolePlan) -> Instance:
    groups = list(dict.fromkeys([os.getgid(), *os.getgroups()]))
    name = f"torchx-{plan['app_id']}-{os.urandom(4).hex()}"
    exported = sorted(filter(str.isidentifier, remote_ops.variables({"keep": [*_FOR_ENROOT, *container["inherit"]]})))
    return Instance(name, os.getuid(), groups, _gpus(plan, role["gpus"]), _step_options(plan, role), exported)


def outer_variables(container: Container, instance: Instance, role: RolePlan) -> dict[str, str]:
    """Return the variables for the runtime's own command. Of the job's, only its choice of GPU libraries is there."""
    if container["runtime"] != "pyxis":
        return remote_ops.variables({})
    # srun would read the variables of the supervisors' step as its own options.
    env = remote_ops.variables({"drop": ["SLURM_*", "SRUN_*"]})
    env.update(remote_ops.variables({"keep": ["SLURM_JOB_ID", "SLURM_CONF*", "SLURM_CLUSTER_NAME"]}))
    # Enroot's default has no libcuda, and a value of ours replaces the image's. So ask for all that the host can give.
    everything = "all" if os.path.exists("/dev/nvidia-modeset") else "compute,compat32,graphics,utility,video"
    chosen = {**env, **role["env"]}.get("NVIDIA_DRIVER_CAPABILITIES") or everything
    return {**env, "NVIDIA_VISIBLE_DEVICES": ",".join(instance.gpus) or "void", "NVIDIA_DRIVER_CAPABILITIES": chosen}


def inner_variables(container: Container, instance: Instance, launch: Launch) -> dict[str, str]:
    """Return the host's variables that go over the image's."""
    env = remote_ops.variables({"keep": [*_INHERITED, *container["inherit"]]})
    if container["runtime"] in ENGINES:  # The image does not know this user, and so has no home for it.
        env.setdefault("HOME", launch.folder)
        env.pop("CUDA_VISIBLE_DEVICES", None)
    elif container["runtime"] == "apptainer":  # It shows all of the host's devices.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(instance.gpus)
    else:  # Enroot shows only the given ones, and numbers them anew.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(instance.gpus))))
    return {name: value for name, value in env.items() if name.isidentifier()}


def _step_options(plan: Plan, role: RolePlan) -> list[str]:
    """Return srun's options for a step on this node."""
    options = [f"--nodelist={os.environ.get('SLURMD_NODENAME')}"]
    parts = [number for number, step in enumerate(plan["scheduler"].get("steps", ())) for _ in range(step["tasks"])]
    if any(parts):  # Roles of several sizes make a heterogeneous job.
        options.append(f"--het-group={parts[slot_roles(plan).index(role)]}")
    on_host = int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
    if 0 < role["gpus"] < on_host:  # Or each replica's step would get the host's first share, and not its own.
        options.append(f"--gres=gpu:{on_host}")
    return options


def _gpus(plan: Plan, asked: int) -> list[str]:
    """Return the replica's GPUs. Indices count within the job's cgroup and mean others outside it, so prefer UUIDs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    given = re.findall(r"(?:^|,)(\d+|(?:GPU|MIG)-[^,]+)", visible or "")
    if plan["handle"].startswith("local:"):  # No scheduler has assigned any.
        given = given[:asked] if visible is not None else [str(index) for index in range(asked)]
    if not given:
        return []
    listing = remote_ops.run(["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"], "", 60, {})
    uuids = dict(re.findall(r"^(\d+), (GPU-\S+)$", listing["stdout"], re.MULTILINE))
    return [uuids.get(gpu, gpu) for gpu in given]


def _identity_mount(path: str) -> Mount:
    return Mount(kind="bind", source=path, target=path, access="rw")


def _is_below(path: str, folders: list[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)
