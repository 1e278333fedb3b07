"""Asks Slurm's controller a question from inside a job."""

from __future__ import annotations

import signal

from airflow_torchx.runtime import remote_ops

_TIMEOUT = 10
#: The user's own defaults for squeue would change what it lists, and times are read as seconds since the epoch.
_ENVIRONMENT: remote_ops.Environment = {"drop": ["SQUEUE_*"], "set": {"SLURM_TIME_FORMAT": "%s"}}


def query(*command: str) -> str:
    """Return what squeue or scontrol prints, which is nothing if the controller does not answer."""
    done = remote_ops.run(list(command), "", _TIMEOUT, _ENVIRONMENT)
    if done["code"] == -signal.SIGTERM:  # The signal that ends the job can reach this command too.
        done = remote_ops.run(list(command), "", _TIMEOUT, _ENVIRONMENT)
    return done["stdout"]


def squeue(*options: str) -> str:
    """Return squeue's rows, with those of the jobs that have just ended."""
    return query("squeue", "--noheader", "--states=all", *options)
