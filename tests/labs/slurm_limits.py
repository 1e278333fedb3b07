"""Limits on the number of submitted jobs, for a Slurm lab that was started with `conf=ENFORCED`."""

import getpass

from tests.labs import wait_until
from tests.labs.slurm import SlurmLab

ENFORCED = "AccountingStorageEnforce=limits,qos"


def add_qos(slurm: SlurmLab, name: str, limit: str) -> None:
    """Add a QOS with a limit such as `MaxSubmitJobsPerUser=5`, and let the user submit to it."""
    slurm.run("sacctmgr", "--immediate", "add", "qos", name, limit)
    slurm.run("sacctmgr", "--immediate", "modify", "user", getpass.getuser(), "set", f"qos+={name}")
    wait_until(lambda: f"QOS={name}(" in slurm.run("scontrol", "show", "assoc_mgr", "flags=qos"), f"the QOS {name}")


def occupy(slurm: SlurmLab, *options: str) -> str:
    """Queue a job that is held, and so counts until it is cancelled. Return its id."""
    return slurm.run("sbatch", "--parsable", "--hold", "--output=/dev/null", *options, "--wrap=true")
