"""Reads the CPU time and the memory of a replica's processes from /proc."""

from __future__ import annotations

import os
import re
import resource
import sys
import time
from typing import NamedTuple

from airflow_torchx.runtime import processes

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGES_PER_MB = (1 << 20) / resource.getpagesize()
_MAXRSS_PER_MB = 1 << 20 if sys.platform == "darwin" else 1 << 10
_RSS_AND_PSS = re.compile(rb"^Rss:\s*(\d+) kB\nPss:\s*(\d+)", re.MULTILINE)
_PF_FORKNOEXEC = 0x40
#: A walk takes about 20 microseconds for each megabyte, so this is 0.15% of a core.
_WALKED_MB_PER_SECOND = 75
_HEAD_START_SECONDS = 15


class TreeUse(NamedTuple):
    #: Since the supervisor started, with the processes that have exited.
    cpu_seconds: float
    memory_mb: float


class _Stat(NamedTuple):
    pid: int
    #: Tells a process from an earlier one with its pid.
    started: int
    parent: int
    #: Its own, and those of the children that it has collected.
    cpu_seconds: float
    resident_mb: float
    #: Whether it runs its parent's program.
    is_fork: bool


class ProcessTree:
    """The processes below the supervisor, and those that a daemon runs for the replica, such as srun's or Docker's.

    :param mark: Text that is in the environment of the latter, or None if there can be none.
    """

    def __init__(self, mark: bytes | None) -> None:
        self.mark = mark
        self.memory = _Memory()
        self._is_marked: dict[tuple[int, int], bool] = {}
        #: By topmost process, the last seen CPU time of each tree that a daemon runs, and the sum for those that ended.
        self._outside: dict[tuple[int, int], float] = {}
        self._ended_outside = 0.0
        #: Whether any process with the mark was ever found.
        self.saw_mark = False

    def read(self) -> TreeUse | None:
        """Return the use as of now, or None where there is no /proc."""
        if sys.platform != "linux":
            return None
        collected = exited_use().cpu_seconds
        stats = [stat for stat in map(_stat, processes.pids()) if stat]
        children: dict[int, list[_Stat]] = {}
        for stat in stats:
            children.setdefault(stat.parent, []).append(stat)
        family = _take_descendants(children, os.getpid())
        cpu_seconds = collected + sum(each.cpu_seconds for each in family)
        trees = [[top, *_take_descendants(children, top.pid)] for top in self._tops(stats, family)]
        outside = {tree[0][:2]: sum(each.cpu_seconds for each in tree) for tree in trees}
        self._ended_outside += sum(seconds for top, seconds in self._outside.items() if top not in outside)
        self._outside = outside
        family += [each for tree in trees for each in tree]
        return TreeUse(cpu_seconds + self.outside_cpu_seconds, self.memory.megabytes(family))

    @property
    def outside_cpu_seconds(self) -> float:
        return self._ended_outside + sum(self._outside.values())

    def _tops(self, stats: list[_Stat], family: list[_Stat]) -> list[_Stat]:
        """Return the topmost marked processes outside the family. Each process's environment is read once."""
        if not self.mark:
            return []
        known, ours = self._is_marked, {os.getpid(), os.getppid()}
        self._is_marked = {
            each[:2]: known[each[:2]] if each[:2] in known else self.mark in processes.read_proc(each.pid, "environ")
            for each in stats
            if each.pid not in ours
        }
        marked = {pid for (pid, _), is_marked in self._is_marked.items() if is_marked}
        self.saw_mark = self.saw_mark or bool(marked)
        outside = marked - {each.pid for each in family}
        return [each for each in stats if each.pid in outside and each.parent not in outside]


def exited_use() -> TreeUse:
    """Return the kernel's totals for the processes that the supervisor has collected: their time, and the largest."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return TreeUse(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / _MAXRSS_PER_MB)


def _stat(pid: int) -> _Stat | None:
    fields = processes.read_proc(pid, "stat").rpartition(b") ")[2].split()
    if not fields or pid in processes.helpers:
        return None
    ticks, is_fork = sum(map(int, fields[11:15])), bool(int(fields[6]) & _PF_FORKNOEXEC)
    return _Stat(pid, int(fields[19]), int(fields[1]), ticks / _TICKS, int(fields[21]) / _PAGES_PER_MB, is_fork)


def _take_descendants(children: dict[int, list[_Stat]], root: int) -> list[_Stat]:
    found = children.pop(root, [])
    for each in found:
        found.extend(children.pop(each.pid, []))
    return found


class _Memory:
    """Adds up processes' memory. A page that they share, as a data loader's workers do, counts once.

    Only a walk over all its pages tells a process's share, which takes seconds for a large job. So walks are rationed,
    and between them a process is taken to share as much as it last did.
    """

    def __init__(self) -> None:
        #: By process, the part of its resident memory that is counted with others.
        self._shared_mb: dict[tuple[int, int], float] = {}
        self._walked_at = time.monotonic() - _HEAD_START_SECONDS
        #: The CPU time that the walks have taken.
        self.walk_seconds = 0.0

    def megabytes(self, family: list[_Stat]) -> float:
        sizes = [each.resident_mb for each in family]
        if len(family) < 2:
            return sum(sizes)
        # Until a walk tells more, a fork is taken to share all that it can have from its parent.
        resident = {each.pid: each.resident_mb for each in family}
        inherited = {each.pid: resident.get(each.parent, each.resident_mb) * each.is_fork for each in family}
        if sum(sizes) <= (time.monotonic() - self._walked_at) * _WALKED_MB_PER_SECOND:
            before = time.thread_time()
            self._shared_mb = {each[:2]: mb for each in family if (mb := _shared_mb(each)) is not None}
            self._walked_at = time.monotonic()
            self.walk_seconds += time.thread_time() - before
        shared = (self._shared_mb.get(each[:2], inherited[each.pid]) for each in family)
        return max(sum(max(size - part, 0) for size, part in zip(sizes, shared)), *sizes)


def _shared_mb(process: _Stat) -> float | None:
    sizes = _RSS_AND_PSS.search(processes.read_proc(process.pid, "smaps_rollup"))
    return (int(sizes[1]) - int(sizes[2])) / 1024 if sizes else None
