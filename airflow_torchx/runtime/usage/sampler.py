"""Samples a slot's use of CPU, memory and GPUs, for as long as its supervisor lives."""

from __future__ import annotations

import collections
import json
import math
import os
import threading
import time
from typing import TypedDict

from airflow_torchx.runtime.plan import Plan, RolePlan
from airflow_torchx.runtime.usage.gpus import GpuReader
from airflow_torchx.runtime.usage.process_tree import ProcessTree, exited_use

#: The pause between samples is a tenth of the time so far, within these seconds. It spans a report of nvidia-smi.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.5, 30.0
#: The share of a core that sampling may take. On a host with many processes, the pauses grow to keep to it.
_CPU_SHARE = 0.002


class Sample(TypedDict, total=False):
    """A line of the ``usage`` stream. What was not measured is left out."""

    time: float
    #: Cores in use.
    cpu: float
    memory_mb: int
    #: The mean over the replica's GPUs in percent, and the memory of the fullest.
    gpu: float
    gpu_memory_mb: int


class Totals(TypedDict):
    """What a slot has used so far. None was not measured."""

    cpu_seconds: float | None
    peak_memory_mb: float | None


def as_line(sample: Sample) -> bytes:
    return json.dumps(sample, separators=(",", ":")).encode() + b"\n"


class Sampler:
    """Samples in a thread of its own, as reading a hung process's memory in /proc hangs too."""

    def __init__(self, plan: Plan, role: RolePlan) -> None:
        #: The samples that the supervisor has yet to take.
        self.samples: collections.deque[Sample] = collections.deque()
        self._in_container = bool(role["container"])
        self._gpus = GpuReader(role["gpus"]) if _holds_gpus(role) else None
        self._longest_pause = min(_LONGEST_PAUSE, (plan.get("idle_gpu_timeout") or math.inf) / 4)
        self._tree = ProcessTree(_script_mark(plan))
        self._cpu_seconds = self._peak_memory_mb = 0.0
        self._thread = threading.Thread(target=self._sample_periodically, daemon=True)
        self._closed = threading.Event()

    def follow(self, replica_folder: str) -> None:
        """Sample the replica that has just started, and any that follow it in this slot."""
        if self._in_container:
            self._tree.mark = os.fsencode(f"={replica_folder}/")
        if not self._thread.ident:
            self._thread.start()

    def totals(self) -> Totals:
        """Return the totals, with all that has exited since the last sample. It costs one system call."""
        if self._in_container and not self._tree.saw_mark:
            return Totals(cpu_seconds=None, peak_memory_mb=None)
        exited = exited_use()
        return Totals(
            cpu_seconds=max(self._cpu_seconds, exited.cpu_seconds + self._tree.outside_cpu_seconds),
            peak_memory_mb=max(self._peak_memory_mb, exited.memory_mb),
        )

    def close(self) -> None:
        self._closed.set()
        if self._gpus:
            self._gpus.close()

    def _sample_periodically(self) -> None:
        began = last = time.monotonic()
        pause = _SHORTEST_PAUSE
        if self._gpus:
            self._gpus.read()
        while not self._closed.wait(pause):
            now, cpu_before = time.monotonic(), self._cost()
            self.samples.append(self._sample(now - last))
            last, affordable = now, (self._cost() - cpu_before) / _CPU_SHARE
            pause = max(_SHORTEST_PAUSE, min((now - began) / 10, self._longest_pause), affordable)

    def _cost(self) -> float:
        """Return the thread's CPU time, without the walks over memory, which have a ration of their own."""
        return time.thread_time() - self._tree.memory.walk_seconds

    def _sample(self, seconds: float) -> Sample:
        sample = Sample(time=round(time.time(), 1))
        tree = self._tree.read()
        if tree and (self._tree.saw_mark or not self._in_container):
            # A process that is collected during the reading is missed, until the next one.
            used = max(tree.cpu_seconds - self._cpu_seconds, 0)
            self._cpu_seconds += used
            self._peak_memory_mb = max(self._peak_memory_mb, tree.memory_mb)
            sample["cpu"], sample["memory_mb"] = round(used / seconds, 2), math.ceil(tree.memory_mb)
        if self._gpus and (gpus := self._gpus.read()):
            sample["gpu"], sample["gpu_memory_mb"] = round(gpus.percent, 2), gpus.memory_mb
        return sample


def _holds_gpus(role: RolePlan) -> bool:
    """Return whether this slot has GPUs. A script's directives, or a site's defaults, give some that no role names."""
    scheduled = "TORCHX_HOST_NAME" in os.environ or "SLURMD_NODENAME" in os.environ
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return bool(role["gpus"]) or (scheduled and visible not in ("", "-1", "NoDevFiles"))


def _script_mark(plan: Plan) -> bytes | None:
    """Return what the steps of a batch script have in their environment. They run below the scheduler's daemon."""
    for part, variable in (("steps", "SLURM_JOB_ID"), ("slots", "LSB_JOBID")):
        if plan["scheduler"].get(part) == []:
            return f"{variable}={os.environ[variable]}\0".encode()
    return None
