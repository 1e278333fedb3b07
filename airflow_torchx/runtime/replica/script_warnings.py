"""Warnings about what an sbatch script did that its exit code does not show."""

from __future__ import annotations

import os
import re

from airflow_torchx.runtime.slurm.query import squeue
from airflow_torchx.runtime.text import readable

_FAILED_STEP = re.compile(rb"srun: error: (?:\S+: tasks? [\d,-]+: |Unable to (?:create step|allocate)).{0,200}")


class ScriptWarnings:
    def __init__(self) -> None:
        self._failed_step: str | None = None

    def read(self, output: bytes) -> None:
        """Look for srun's report of a failed step. Slurm itself forgets a step at once, unless it has accounting."""
        if not self._failed_step and (found := _FAILED_STEP.search(output)):
            self._failed_step = readable(found[0])

    def at_exit(self, pid: int, exit_code: int) -> list[str]:
        """Return the warnings for a script that ran with this process id."""
        warnings = [
            f"Warning: the script submitted job {job}, which no task watches or cancels. To go on past a time limit, "
            "use Recovery(time_limit=...); for a next stage, use another task"
            for job in _submitted_from(pid)
        ]
        if self._failed_step and exit_code == 0:
            warnings.append(
                f"Warning: the script exited with code 0, but one of its steps failed ({self._failed_step}). "
                "For that to fail the task, put `set -e` in the script"
            )
        return warnings


def _submitted_from(session: int) -> list[str]:
    """Return the later jobs that were submitted from this session. A script need not print their ids."""
    listing = squeue("--me", "--all", "--Format=ArrayJobID,AllocSID")
    jobs = re.findall(rf"^(\d+) +{session} *$", listing, re.MULTILINE)
    return sorted({job for job in jobs if int(job) > int(os.environ["SLURM_JOB_ID"])}, key=int)
