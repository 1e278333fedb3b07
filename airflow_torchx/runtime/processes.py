"""The processes below this one: finding, signalling and ending them."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
#: Rounds of SIGKILL, a tenth of a second apart. A process that hangs on a disk outlasts them all.
_KILL_ROUNDS = 100
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh"})
# Programs that only start another, and would die of a signal that is meant for it.
_WRAPPERS = _SHELLS | {"env", "time", "timeout", "nohup", "uv", "conda", "pixi", "poetry", "nsys", "appinit", "tini"}

#: Children that work for this process itself, and are no part of the program that it runs.
helpers: set[int] = set()


class Process(NamedTuple):
    pid: int
    parent: int
    name: str


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent exits, so that not even a daemon escapes. Linux only."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> dict[int, int]:
    """Collect every child that has exited. Return their exit codes by pid, negative for a signal."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
            codes[pid] = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return codes


def descendants(root: int | None = None) -> list[Process]:
    """Return the live processes below ``root``, by default this one, parents first."""
    if root is None and sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # Reading all of /proc would take longer than a short program runs.
            return []
    children: dict[int, list[Process]] = {}
    for process in _all_processes():
        children.setdefault(process.parent, []).append(process)
    found = children.pop(root or os.getpid(), [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def with_variable(name: str, value: str) -> list[Process]:
    """Return the processes that were started with this variable, and all below them, parents first. Linux only."""
    found = {each.pid: each for each in _all_processes() if f"{name}={value}" in environment(each)}
    tops = [each for each in found.values() if each.parent not in found]
    return list(dict.fromkeys(each for top in tops for each in (top, *descendants(top.pid))))


def topmost_unwrapped(family: list[Process], also: re.Pattern[str] | None = None) -> list[Process]:
    """Return the topmost processes and, below each wrapper among them, its children. ``also`` names more wrappers."""
    pids = {process.pid for process in family}
    reached: dict[int, Process] = {}
    for process in family:
        parent = reached.get(process.parent)
        if process.parent not in pids or (parent and (is_wrapper(parent) or (also and also.match(parent.name)))):
            reached[process.pid] = process
    return list(reached.values())


def inheritable() -> dict[str, str]:
    """Return this process's variables but for Airflow's, which hold its database password and its Fernet key."""
    return {name: value for name, value in os.environ.items() if not name.lstrip("_").startswith("AIRFLOW")}


def environment(process: Process) -> list[str]:
    """Return the ``NAME=value`` that the process was started with."""
    return os.fsdecode(read_proc(process.pid, "environ")).split("\0")


def is_wrapper(process: Process) -> bool:
    return _executable(process) in _SHELLS or process.name in _WRAPPERS


def is_python(process: Process) -> bool:
    return _executable(process).startswith("python")


def catches(process: Process, number: int) -> bool:
    """Return whether the process has a handler for the signal, or blocks it in order to take it in another thread."""
    status = read_proc(process.pid, "status")
    # A process with one thread blocks signals only for a moment, as a shell does whenever it forks.
    fields = rb"SigCgt" if re.search(rb"^Threads:\s*1$", status, re.MULTILINE) else rb"SigCgt|SigBlk"
    masks = re.findall(rb"^(?:%s):\s*(\w+)" % fields, status, re.MULTILINE)
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def send(targets: Iterable[Process], number: int) -> None:
    for process in targets:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, number)


def kill_descendants() -> bool:
    """Send SIGKILL to all below this process. Return whether there were any."""
    family = descendants()
    send(family, signal.SIGKILL)
    return bool(family)


def kill_marked(name: str, value: str) -> None:
    """Send SIGKILL to the other processes that ``marked`` finds, until there are none."""
    for _ in range(_KILL_ROUNDS):
        left = [each for each in with_variable(name, value) if each.pid != os.getpid()]
        if not left:
            return
        send(left, signal.SIGKILL)
        time.sleep(0.1)


def _executable(process: Process) -> str:
    try:
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe"))
    except OSError:
        return process.name


def read_proc(pid: int, name: str) -> bytes:
    """Return one of a process's files in /proc, or nothing if it cannot be read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def pids() -> Iterable[int]:
    """Return the ids of the host's processes. Linux only."""
    return map(int, filter(str.isdigit, os.listdir("/proc")))


def _all_processes() -> Iterable[Process]:
    """Yield the live processes that this user can see."""
    if sys.platform != "linux":
        yield from _from_ps()
        return
    for pid in pids():
        head, _, tail = read_proc(pid, "stat").rpartition(b") ")
        fields = tail.split()
        if fields and fields[0] != b"Z" and pid not in helpers:
            yield Process(pid, int(fields[1]), head.partition(b"(")[2].decode(errors="replace"))


def _from_ps() -> Iterable[Process]:
    with subprocess.Popen(["ps", "-axo", "pid=,ppid=,stat=,ucomm="], stdout=subprocess.PIPE, text=True) as ps:
        rows = [line.split(None, 3) for line in ps.communicate()[0].splitlines()]
    return [
        Process(int(row[0]), int(row[1]), row[-1].strip()) for row in rows if row[2][0] != "Z" and int(row[0]) != ps.pid
    ]
