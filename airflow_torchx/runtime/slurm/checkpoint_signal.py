"""Sends the checkpoint signal to the trainers that a script's own srun started on this host, below no supervisor."""

from __future__ import annotations

import os

from airflow_torchx.runtime import processes, trainers
from airflow_torchx.runtime.processes import Process


def step_processes() -> list[Process]:
    """Return this host's processes in the job's steps, but for the caller's own step."""
    job, excluded = os.environ["SLURM_JOB_ID"], (None, os.environ.get("SLURM_STEP_ID"))
    found = []
    for process in processes.descendants(root=1):
        env = dict(each.partition("=")[::2] for each in processes.environment(process))
        if env.get("SLURM_JOB_ID") == job and env.get("SLURM_STEP_ID") not in excluded:
            found.append(process)
    return found


def main(arguments: list[str]) -> int:
    """Send the signal that the argument names, and print what was sent. This runs as one more step of the job."""
    for name in trainers.ask_to_save(step_processes(), arguments[0]):
        print(f"sent {name}")
    return 0
