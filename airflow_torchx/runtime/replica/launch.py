"""The command, environment and working directory for one run of a replica."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple, TypedDict

from airflow_torchx.runtime import atomic_files, macros, processes, record, uncached
from airflow_torchx.runtime.plan import Plan, RolePlan
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.replica.working_directory import starting_folder
from airflow_torchx.runtime.text import to_bytes

_BASH_ENV = "torchx_bash_env"


class Assignment(TypedDict):
    """The leader's order to a supervisor to run a replica."""

    replica: int
    rank0_host: str
    rank0_port: int
    restarts: int
    #: The variables that name each role's hosts.
    role_hosts: dict[str, str]


class Launch(NamedTuple):
    command: list[str]
    #: The job's own variables. They override the inherited ones.
    env: dict[str, str]
    cwd: str
    #: The replica's own folder.
    folder: str
    result_file: str
    metrics_file: str
    job_folder: str
    checkpoint_dir: str


class OwnFiles(NamedTuple):
    """What an item of a sweep has in place of its replica's files, and the variables that tell it which it is."""

    result_file: str
    metrics_file: str
    env: dict[str, str]


def prepare(
    folder: JobFolder, plan: Plan, role: RolePlan, assignment: Assignment, item: OwnFiles | None = None
) -> Launch:
    """Write the replica's files, and return how to start its program."""
    name = record.replica_name(role["name"], assignment["replica"])
    replica_folder = folder.replica(name)
    checkpoints = os.path.expanduser(plan["checkpoint_dir"])
    for path in (f"{replica_folder}/files", checkpoints):
        os.makedirs(path, exist_ok=True)
    for filename, text in plan["files"].items():
        atomic_files.write(f"{replica_folder}/files/{filename}", to_bytes(text))
        os.chmod(f"{replica_folder}/files/{filename}", 0o700)
    result_file = item.result_file if item else f"{replica_folder}/result.json"
    if uncached.exists(result_file):  # An earlier run's result must not pass for this one's.
        os.unlink(result_file)
    # Where output is relayed, the leader writes the record's metrics file, and may be on this very host.
    metrics_file = f"{replica_folder}/metrics.unsent" if plan["relay"] else folder.stream(name, "metrics")
    metrics_file = item.metrics_file if item else metrics_file

    cwd, _ = starting_folder(plan)
    code = plan["workspace"]["copy"] if plan["workspace"] else cwd
    data = _inputs_and_outputs(plan)
    values = {
        "app_id": plan["app_id"],
        "replica_id": str(assignment["replica"]),
        "img_root": code,
        "rank0_env": "TORCHX_RANK0_HOST",
        "checkpoint_dir": checkpoints,
        "result_file": result_file,
        "torchx_files": f"{replica_folder}/files",
        **data,
    }
    isolated = role["container"] and not role["container"]["host_network"]
    provided = {
        "TORCHX_JOB_ID": plan["handle"],
        "TORCHX_REPLICA_ID": values["replica_id"],
        "TORCHX_NUM_REPLICAS": str(role["replicas"]),
        "TORCHX_RANK0_HOST": "127.0.0.1" if isolated else assignment["rank0_host"],
        "TORCHX_RANK0_PORT": str(assignment["rank0_port"]),
        **assignment["role_hosts"],
        "TORCHX_RESTART_COUNT": str(assignment["restarts"]),
        "TORCHX_RESULT_FILE": result_file,
        "TORCHX_METRICS_FILE": metrics_file,
        "TORCHX_CHECKPOINT_DIR": checkpoints,
        **{macros.variable_of(macro): path for macro, path in data.items()},
        "PYTHONUNBUFFERED": "1",
        **(item.env if item else {}),
    }
    if plan["stall_timeout"]:
        provided["PYTHONFAULTHANDLER"] = "1"  # So that a stalled process prints its stacks when it is aborted.
    requested = {name: macros.expand(value, values) for name, value in role["env"].items()}
    command = [macros.expand(part, values) for part in role["command"]]
    env = {**provided, **requested, **plan["secret_env"]}
    if plan["setup"] or plan["requirements"]:
        command = wrap_in_setup(plan["setup"], command, exports(env) + _activation(plan, role), replica_folder)
        env = provided
    return Launch(command, env, cwd, replica_folder, result_file, metrics_file, folder.path, checkpoints)


def inherited_variables(plan: Plan, role: RolePlan, replica_folder: str) -> dict[str, str]:
    """Return the variables that a program on the host starts with, before the job's own are set."""
    merged = {**processes.inheritable(), **slurm_overrides(plan, role)}
    env = {name: value for name, value in merged.items() if value is not None}
    # A service manager or /bin/sh on the way to the worker may have dropped the function `module`.
    init = f"{env.get('MODULESHOME')}/init/bash"
    if "MODULESHOME" in env and not any(name.startswith("BASH_FUNC_module") for name in env) and os.path.isfile(init):
        env.setdefault("BASH_ENV", init)
    original, wrapper = env.get("BASH_ENV"), f"{replica_folder}/{_BASH_ENV}"
    if original and os.path.basename(original) != _BASH_ENV:  # A job that a job submitted has a wrapper already.
        path = shlex.quote(os.path.expanduser(os.path.expandvars(original)))
        atomic_files.write(wrapper, to_bytes(f"__torchx_original={path}\n") + read_resource("replica/bash_env.sh"))
        env["BASH_ENV"] = re.sub(r"[$`\\]", r"\\\g<0>", wrapper)  # Bash expands it.
    return env


def slurm_overrides(plan: Plan, role: RolePlan) -> dict[str, str | None]:
    """Return the variables that let the only task of one of our steps start processes of its own. None unsets one."""
    if not plan["scheduler"].get("steps") or os.environ.get("SLURM_STEP_NUM_TASKS") != "1":
        return {}
    overrides: dict[str, str | None] = {}
    if "PMI_FD" not in os.environ and "PMIX_RANK" not in os.environ:
        # Open MPI takes a step's id to mean that srun has set up MPI, and aborts if it has not.
        overrides.update(SLURM_STEP_ID=None, SLURM_STEPID=None)
    # Under any other job name, Lightning expects srun to have started one process for each device. Under this one, it
    # starts them itself, but does not save and requeue at the time limit. So it is only for where it may be needed.
    gpus = role["gpus"] or int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
    saves_at_limit = plan["checkpoint_signal"] or plan["scheduler"].get("warning")
    if gpus > 1 or not (gpus or saves_at_limit):
        overrides["SLURM_JOB_NAME"] = "interactive"
    return overrides


def exports(env: Mapping[str, str | None]) -> bytes:
    """Return shell lines that set these variables, or unset them. Others could read them on a command line."""
    lines = (f"unset {k}\n" if v is None else f"export {shlex.quote(f'{k}={v}')}\n" for k, v in env.items())
    return to_bytes("".join(lines))


def read_resource(name: str) -> bytes:
    """Return a file of the runtime, which may be in a zip."""
    import pkgutil

    return pkgutil.get_data("airflow_torchx.runtime", name) or b""


def _activation(plan: Plan, role: RolePlan) -> bytes:
    if not plan["requirements"]:
        return b""
    from airflow_torchx.runtime.venvs.host import activation

    return activation(plan, role)


def wrap_in_setup(setup: str | None, command: list[str], after: bytes, replica_folder: str) -> list[str]:
    """Return a command that runs the user's bash lines, then ours in ``after``, and then ``command``."""
    start, lines, variables = f"{replica_folder}/start.sh", f"{replica_folder}/setup.sh", f"{replica_folder}/env.sh"
    atomic_files.write(start, read_resource("replica/setup.sh"))
    atomic_files.write(lines, to_bytes(setup or ""))
    atomic_files.write(variables, after)
    return ["bash", start, 'cfg["setup"]', lines, variables, *command]


def _inputs_and_outputs(plan: Plan) -> dict[str, str]:
    """Make the outputs' folders, and return the paths of the inputs and the outputs by macro."""
    paths = {f"inputs.{name}": path for name, path in plan["inputs"].items()}
    for name, path in plan["outputs"].items():
        os.makedirs(os.path.dirname(os.path.expanduser(path)), exist_ok=True)
        paths[f"outputs.{name}"] = os.path.expanduser(path).rstrip("/")
    return paths
