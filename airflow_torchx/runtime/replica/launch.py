"""The command, environment and working directory for one run of a replica."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple, TypedDict

from airflow_torchx.runtime import macros, record, uncached
from airflow_torchx.runtime.record import JobFolder, Plan, RolePlan
from airflow_torchx.runtime.replica.working_directory import starting_folder
from airflow_torchx.runtime.text import to_bytes


class Assignment(TypedDict):
    """The leader's order to a supervisor to run a replica."""

    replica: int
    rank0_host: str
    rank0_port: int
    restarts: int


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


def prepare(folder: JobFolder, plan: Plan, role: RolePlan, assignment: Assignment) -> Launch:
    """Write the replica's files, and return how to start its program."""
    name = record.replica_name(role["name"], assignment["replica"])
    replica_folder = folder.replica(name)
    checkpoints = os.path.expanduser(plan["checkpoint_dir"])
    for path in (f"{replica_folder}/files", checkpoints):
        os.makedirs(path, exist_ok=True)
    for filename, text in plan["files"].items():
        record.write(f"{replica_folder}/files/{filename}", to_bytes(text))
        os.chmod(f"{replica_folder}/files/{filename}", 0o700)
    result_file = f"{replica_folder}/result.json"
    if uncached.exists(result_file):  # An earlier run's result must not pass for this one's.
        os.unlink(result_file)
    # Where output is relayed, the leader writes the record's metrics file, and may be on this very host.
    metrics_file = f"{replica_folder}/metrics.unsent" if plan["relay"] else folder.stream(name, "metrics")

    cwd, _ = starting_folder(plan)
    code = plan["workspace"]["copy"] if plan["workspace"] else cwd
    values = {
        "app_id": plan["app_id"],
        "replica_id": str(assignment["replica"]),
        "img_root": code,
        "rank0_env": "TORCHX_RANK0_HOST",
        "checkpoint_dir": checkpoints,
        "result_file": result_file,
        "torchx_files": f"{replica_folder}/files",
    }
    isolated = role["container"] and not role["container"]["host_network"]
    provided = {
        "TORCHX_JOB_ID": plan["handle"],
        "TORCHX_REPLICA_ID": values["replica_id"],
        "TORCHX_NUM_REPLICAS": str(role["replicas"]),
        "TORCHX_RANK0_HOST": "127.0.0.1" if isolated else assignment["rank0_host"],
        "TORCHX_RANK0_PORT": str(assignment["rank0_port"]),
        "TORCHX_RESTART_COUNT": str(assignment["restarts"]),
        "TORCHX_RESULT_FILE": result_file,
        "TORCHX_METRICS_FILE": metrics_file,
        "TORCHX_CHECKPOINT_DIR": checkpoints,
        "PYTHONUNBUFFERED": "1",
    }
    if plan["stall_timeout"]:
        provided["PYTHONFAULTHANDLER"] = "1"  # So that a stalled process prints its stacks when it is aborted.
    requested = {name: macros.expand(value, values) for name, value in role["env"].items()}
    command = [macros.expand(part, values) for part in role["command"]]
    env = {**provided, **requested, **plan["secret_env"]}
    if plan["setup"]:
        command = _wrap_in_setup(plan["setup"], command, env, replica_folder)
        env = provided
    return Launch(command, env, cwd, replica_folder, result_file, metrics_file, folder.path, checkpoints)


def exports(env: Mapping[str, str | None]) -> bytes:
    """Return shell lines that set these variables, or unset them. Others could read them on a command line."""
    import shlex

    lines = (f"unset {k}\n" if v is None else f"export {shlex.quote(f'{k}={v}')}\n" for k, v in env.items())
    return to_bytes("".join(lines))


def read_resource(name: str) -> bytes:
    """Return a file of the runtime, which may be in a zip."""
    import pkgutil

    return pkgutil.get_data("airflow_torchx.runtime", name) or b""


def _wrap_in_setup(setup: str, command: list[str], env: dict[str, str], replica_folder: str) -> list[str]:
    start, lines, variables = f"{replica_folder}/start.sh", f"{replica_folder}/setup.sh", f"{replica_folder}/env.sh"
    record.write(start, read_resource("replica/setup.sh"))
    record.write(lines, to_bytes(setup))
    record.write(variables, exports(env))
    return ["bash", start, 'cfg["setup"]', lines, variables, *command]
