"""Finding the processes of a program that do the training, and sending them the checkpoint signal."""

from __future__ import annotations

import re
import signal

from airflow_torchx.runtime import processes
from airflow_torchx.runtime.event_loop import USER_SIGNALS
from airflow_torchx.runtime.processes import Process

_LAUNCHERS = re.compile(
    rb"torchrun\0|torch\.distributed\.(run|launch)\0|ft_launcher\0|/torchx_ray\.py\0"
    rb"|(?<![-\w])(accelerate\0|deepspeed[.\0])"
)
# Those launchers give their ranks a LOCAL_RANK. SlurmRay marks its one command.
_RANK = re.compile(rb"(^|\0)(LOCAL_RANK|TORCHX_RAY_DRIVER)=")
# MPI's and Apptainer's starters catch every signal and pass it on, so their handlers say nothing of the program's.
_FORWARDERS = re.compile(r"mpirun|mpiexec|hydra_|(orterun|orted|prterun|prted?|apptainer|singularity|starter(-suid)?)$")
_REMOTE_SHELLS = ("ssh", "rsh", "blaunch")
# These run beside the trainers. srun would pass a signal on to its tasks, which may be launchers.
_HELPERS = re.compile(r"srun$|squashfuse|fuse")


def find(family: list[Process]) -> list[Process]:
    """Return the processes that do the training: not their launcher, a shell around them, or their data loaders."""
    reached = processes.topmost_unwrapped(list(filter(_is_rank, family)) or family, also=_FORWARDERS)
    reached = [each for each in reached if not _FORWARDERS.match(each.name)]
    found = [each for each in reached if not processes.is_wrapper(each)] or reached
    return [each for each in found if not (_HELPERS.match(each.name) or each.name in _REMOTE_SHELLS)]


def ask_to_save(family: list[Process], name: str) -> list[str]:
    """Send the checkpoint signal to the trainers, and return the names of the signals that were sent.

    With ``"auto"``, each trainer gets SIGUSR1 if it catches that, else SIGTERM if it catches that, else nothing.
    """
    chosen = _choose_signals(family, name)
    numbers = set(chosen.values())
    # Only mpirun can reach the ranks that it has started on other hosts with a remote shell.
    callers = {each.parent for each in family if each.name in _REMOTE_SHELLS}
    mpiruns = [each for each in family if each.pid in callers and _FORWARDERS.match(each.name)]
    if mpiruns and len(numbers) == 1 and numbers.issubset(USER_SIGNALS):
        chosen = dict.fromkeys(mpiruns, min(numbers))
    for process, number in chosen.items():
        processes.send([process], number)
    return sorted(number.name for number in numbers)


def _choose_signals(family: list[Process], name: str) -> dict[Process, signal.Signals]:
    found = find(family)
    # Lightning's rank 0 starts the other ranks itself, and so looks like a launcher. But it has a handler.
    pids = {trainer.parent for trainer in found}
    parents = [each for each in family if each.pid in pids and not (processes.is_wrapper(each) or _is_launcher(each))]
    if name == "auto":
        # A launcher that has no ranks yet would take SIGTERM for the end.
        found = [each for each in found if _is_rank(each) or not _is_launcher(each)]
        return _first_caught([*found, *parents], [signal.SIGUSR1, signal.SIGTERM])
    named = signal.Signals[name]
    return {**dict.fromkeys(found, named), **_first_caught(parents if named in USER_SIGNALS else [], [named])}


def _first_caught(candidates: list[Process], numbers: list[signal.Signals]) -> dict[Process, signal.Signals]:
    """Return the first of these signals that each process catches. Those that catch none are left out."""
    return {each: number for each in candidates for number in reversed(numbers) if processes.catches(each, number)}


def _is_launcher(process: Process) -> bool:
    return bool(_FORWARDERS.match(process.name) or _LAUNCHERS.search(processes.read_proc(process.pid, "cmdline")))


def _is_rank(process: Process) -> bool:
    return _RANK.search(processes.read_proc(process.pid, "environ")) is not None
