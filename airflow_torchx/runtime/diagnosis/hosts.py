"""Finding the host on which a batch script's step failed, in what srun, torchrun and mpirun print."""

from __future__ import annotations

import re

_SRUN = re.compile(r"srun: error: ([\w.-]+): tasks? ([\d,-]{1,200}): (.*)")
_TORCHRUN = re.compile(r"host +: (\S+)\n.*rank +: (\d+) \(local_rank")
_MPIRUN = re.compile(r"process rank \d+ with PID \d+ on\s+node (\S+) exited")
#: How the tasks end that srun stops because another has failed.
_STOPPED = ("Terminated", "Killed")
#: How many of a task's last lines may come after srun's report of its exit, which travels apart from them.
_LATE_LINES = 3


def failed_host(stderr: str, task: int | None, rank: str | None, start: int) -> str | None:
    """Return the host of the task or the rank that printed the error, or else the first that is reported as failed.

    :param start: The number of the error's line in ``stderr``. What stands well above it is about earlier steps.
    """
    lines = stderr.splitlines()
    below, just_above = "\n".join(lines[start:]), "\n".join(lines[:start][-_LATE_LINES:])
    exits = _SRUN.findall(below)
    if not exits and not below.startswith("Traceback"):  # Python takes too long to exit for its output to come late.
        exits = _SRUN.findall(just_above)
    if task is not None:
        own = [host for host, tasks, _ in exits if _includes(tasks, task)]
        if own:
            return str(own[0])
    if rank:
        # torchrun gives a host's full name, and Slurm must be given its own.
        named = {host.partition(".")[0] for host, each in _TORCHRUN.findall(below) if each == rank}
        own = [host for host, _, _ in exits if host.partition(".")[0] in named]
        if own:
            return str(own[0])
    if exits:
        return str(min(exits, key=lambda each: each[2].startswith(_STOPPED))[0])
    noticed = _MPIRUN.search(below)
    return noticed[1] if noticed else None


def _includes(tasks: str, task: int) -> bool:
    """Return whether a list such as ``0-3,8`` has the task."""
    return any(int(first) <= task <= int(last or first) for first, last in re.findall(r"(\d+)(?:-(\d+))?", tasks))
