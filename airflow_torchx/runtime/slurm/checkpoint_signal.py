"""Sends the checkpoint signal to the trainers that a script's own srun started on this host, below no supervisor."""

from __future__ import annotations

import os

from airflow_torchx.runtime import processes, trainer_processes


def main(arguments: list[str]) -> int:
    """Send the signal that the argument names, and print what was sent. This runs as one more step of the job."""
    job, step = (f"{name}={os.environ[name]}" for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    family = []
    for process in processes.descendants(root=1):
        env = processes.environment(process)
        if job in env and step not in env and any(each.startswith("SLURM_STEP_ID=") for each in env):
            family.append(process)
    for name in trainer_processes.ask_to_save(family, arguments[0]):
        print(f"sent {name}")
    return 0
