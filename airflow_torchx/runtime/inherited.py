"""What a program inherits from its supervisor: variables and descriptors, as it would from the scheduler itself."""

from __future__ import annotations

import contextlib
import os

from airflow_torchx.runtime import processes
from airflow_torchx.runtime.record import Plan, RolePlan


def variables(plan: Plan, role: RolePlan) -> dict[str, str]:
    """Return the variables that a program on the host starts with, before the job's own."""
    env = processes.inheritable()
    for name in hidden(plan, role):
        env.pop(name, None)
    # A service manager or /bin/sh on the way to the worker may have dropped the function `module`.
    init = f"{env.get('MODULESHOME')}/init/bash"
    if "MODULESHOME" in env and not any(name.startswith("BASH_FUNC_module") for name in env) and os.path.isfile(init):
        env.setdefault("BASH_ENV", init)
    return env


def hidden(plan: Plan, role: RolePlan) -> list[str]:
    """Return the variables of our own Slurm step that a role's only replica must not see.

    Lightning takes a count of tasks to mean that srun has started all its processes, and so starts none. Open MPI
    takes a step's id to mean that srun has set up MPI, and aborts if it has not.
    """
    if role["replicas"] > 1 or not plan["scheduler"].get("steps"):
        return []
    has_mpi = "PMI_FD" in os.environ or "PMIX_RANK" in os.environ
    counts = ["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"]
    return counts if has_mpi else [*counts, "SLURM_STEP_ID", "SLURM_STEPID"]


def descriptors() -> list[int]:
    """Return the socket on which an MPI library talks to ``srun --mpi=pmi2``, if there is one."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        if os.get_inheritable(descriptor):  # Otherwise the variable is stale, and the descriptor is one of ours.
            return [descriptor]
    return []
