"""What a program inherits from its supervisor: variables and descriptors, as it would from the scheduler itself."""

from __future__ import annotations

import contextlib
import os
import re
import shlex

from airflow_torchx.runtime import processes, record
from airflow_torchx.runtime.record import Plan, RolePlan
from airflow_torchx.runtime.replica.launch import read_resource
from airflow_torchx.runtime.text import to_bytes

_BASH_ENV = "torchx_bash_env"


def variables(plan: Plan, role: RolePlan, replica_folder: str) -> dict[str, str]:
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
        record.write(wrapper, to_bytes(f"__torchx_original={path}\n") + read_resource("replica/bash_env.sh"))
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


def descriptors() -> list[int]:
    """Return the socket on which an MPI library talks to ``srun --mpi=pmi2``, if there is one."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        if os.get_inheritable(descriptor):  # Otherwise the variable is stale, and the descriptor is one of ours.
            return [descriptor]
    return []
