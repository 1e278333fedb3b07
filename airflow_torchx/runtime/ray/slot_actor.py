"""The actor that holds one bundle and runs its supervisor, and the setup hook for the program's own Ray workers."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from typing import Any, cast

from airflow_torchx.runtime import atomic_files, processes, record
from airflow_torchx.runtime.plan import Plan, role_to_build_for, slot_roles
from airflow_torchx.runtime.ray.driver_config import fetch_config, open_folder, runtime_folder
from airflow_torchx.runtime.ray.memory import RaySupervisor
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.replica import launch
from airflow_torchx.runtime.replica.working_directory import starting_folder
from airflow_torchx.runtime.secret_files import remove_secrets
from airflow_torchx.runtime.venvs import host as venvs

_CONFIG_URI, _SLOT = "TORCHX_RAY_CONFIG", "TORCHX_RAY_SLOT"
#: The prefixes of the variables that the program's own workers do not get.
_REPLICA_ONLY = ("TORCHX_REPLICA_ID", "TORCHX_RANK0_", "TORCHX_RESULT_FILE", "TORCHX_METRICS_FILE", "TORCHX_RESTART")
#: For a replica that reserved no GPU, Ray leaves these unset, which shows it the GPUs of all other jobs on the node.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


class Slot:
    def prepare(self, config_uri: str, number: int) -> str:
        """Put the workspace and the requirements on this node, and return the node's host name."""
        self._config_uri, self._number, self._config = config_uri, number, fetch_config(config_uri)
        open_folder(self._config)
        plan = self._config["plan"]
        starting_folder(plan)
        if role_to_build_for(plan):
            venvs.build(plan, slot_roles(plan)[number])
        return socket.gethostname()

    def touch(self, name: str) -> None:
        folder = self._config["plan"]["checkpoint_dir"]
        os.makedirs(folder, exist_ok=True)
        atomic_files.write(os.path.join(folder, name), b"")

    def sees(self, name: str) -> bool:
        return os.path.exists(os.path.join(self._config["plan"]["checkpoint_dir"], name))

    def remove(self, name: str) -> None:
        os.unlink(os.path.join(self._config["plan"]["checkpoint_dir"], name))

    def supervise(self, leader: str, port: int, job_config: dict[str, Any]) -> str:
        """Run the supervisor to its end, and return what it printed."""
        runtime = runtime_folder()
        python = self._config["plan"]["scheduler"]["python"] or sys.executable
        command = [python, "-IS", runtime, __name__, self._config["job_dir"], leader, str(port), str(self._number)]
        try:
            done = subprocess.run(
                command,
                env=self._environment(job_config),
                # The plan holds secrets, and all jobs run as one Unix user, so it stays off the disk.
                input=json.dumps(self._config["plan"]).encode(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            return f'cfg["python"]={python!r} cannot be run ({error.strerror}); name a Python 3.8+ on the nodes'
        return done.stdout.decode(errors="replace")

    def _environment(self, job_config: dict[str, Any]) -> dict[str, str]:
        """Return the node's variables, with those by which ``ray.init()`` joins this cluster as part of this job."""
        import ray

        runtime_env = {
            **job_config["runtime_env"],
            "worker_process_setup_hook": f"{__name__}.{set_up_worker.__name__}",
            "env_vars": {_CONFIG_URI: self._config_uri, _SLOT: str(self._number)},
        }
        env = {name: value for name, value in os.environ.items() if name not in ("RAY_JOB_ID", "RAY_RAYLET_PID")}
        paths = env.pop("PYTHONPATH", "").split(os.pathsep)
        own_paths = os.pathsep.join(path for path in paths if path and "_ray_pkg_torchx_" not in path)
        return {
            **env,
            **({} if slot_roles(self._config["plan"])[self._number]["gpus"] else _NO_GPUS),
            **({"PYTHONPATH": own_paths} if own_paths else {}),
            "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
            "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({**job_config, "runtime_env": runtime_env}),
        }


def set_up_worker() -> None:
    """Give a worker that the program started the job's env, workspace and requirements, which Ray would list."""
    try:
        plan = fetch_config(os.environ[_CONFIG_URI])["plan"]
    except SystemExit:  # A detached actor, restarted after its job ended.
        return
    role = slot_roles(plan)[int(os.environ[_SLOT])]
    plan["setup"] = None
    if plan["requirements"]:
        plan["requirements"]["python"] = sys.executable
        venvs.enter(venvs.build(plan, role))
        plan["requirements"] = None
    with tempfile.TemporaryDirectory() as scratch:
        placeholder = launch.Assignment(replica=0, rank0_host="", rank0_port=0, restarts=0, role_hosts={})
        prepared = launch.prepare(JobFolder(scratch), plan, role, placeholder)
    os.environ.update({name: value for name, value in prepared.env.items() if not name.startswith(_REPLICA_ONLY)})
    # The program may have chosen a working_dir. Only the path tells: Ray crashes if asked before the first task.
    if os.path.isdir(prepared.cwd) and "working_dir_files" not in os.getcwd():
        os.chdir(prepared.cwd)
        sys.path[:0] = [prepared.cwd, *filter(None, prepared.env.get("PYTHONPATH", "").split(os.pathsep))]


def main(arguments: list[str]) -> int:
    """Run the supervisor out of reach of Ray, which would kill it with the actor and leave the program running."""
    path, leader, port, slot = arguments
    folder, plan = JobFolder(path), cast(Plan, record.decode(sys.stdin.buffer.read()))
    if os.fork():
        return 0
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block SIGINT.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.adopt_orphans()
    lock = os.open(f"{folder.path}/slots.lock", os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # Some shared disks have no locks.
        fcntl.lockf(lock, fcntl.LOCK_SH)
    pid = os.fork()
    if not pid:
        RaySupervisor(folder, plan, int(slot)).serve(leader.split(","), int(port))
        return 0
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.waitpid(pid, 0)
    processes.kill_descendants()  # A supervisor that was killed left its program to us.
    if _is_last_slot(lock):
        remove_secrets(folder)
    return 0


def _is_last_slot(lock: int) -> bool:
    """Release this slot's shared lock, and return whether no other slot still uses the job's folder."""
    try:
        fcntl.lockf(lock, fcntl.LOCK_UN)
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True
