"""Reads the CPU time and the memory of a replica's processes from /proc."""

from __future__ import annotations

import os
import re
import resource
import sys
from typing import NamedTuple

from airflow_torchx.runtime import processes

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGES_PER_MB = (1 << 20) / resource.getpagesize()
_MAXRSS_PER_MB = 1 << 20 if sys.platform == "darwin" else 1 << 10
_PSS = re.compile(rb"^Pss:\s*(\d+)", re.MULTILINE)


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


class ProcessTree:
    """The processes below the supervisor, and those that a daemon runs for the replica, such as srun's or Docker's.

    :param mark: Text that is in the environment of the latter, or None if there can be none.
    """

    def __init__(self, mark: bytes | None) -> None:
        self.mark = mark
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
        return TreeUse(cpu_seconds + self.outside_cpu_seconds, _memory_mb(family))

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
    ticks = sum(map(int, fields[11:15]))
    return _Stat(pid, int(fields[19]), int(fields[1]), ticks / _TICKS, int(fields[21]) / _PAGES_PER_MB)


def _take_descendants(children: dict[int, list[_Stat]], root: int) -> list[_Stat]:
    found = children.pop(root, [])
    for each in found:
        found.extend(children.pop(each.pid, []))
    return found


def _memory_mb(family: list[_Stat]) -> float:
    """Count a page that processes share, as a data loader's workers do, only once."""
    if len(family) == 1:  # Proportional sizes cost a walk over all pages.
        return family[0].resident_mb
    shares = ((each, _PSS.search(processes.read_proc(each.pid, "smaps_rollup"))) for each in family)
    return sum(int(share[1]) / 1024 if share else each.resident_mb for each, share in shares)
