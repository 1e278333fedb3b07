"""Adds up what a run of the job uses, for the leader. It does no I/O, and compares no two hosts' clocks."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from airflow_torchx.runtime.record import RunUsage

if TYPE_CHECKING:
    from airflow_torchx.runtime.usage.sampler import Sample, Totals


class Allocated(NamedTuple):
    """What a job was given, and when."""

    cpus: int
    gpus: int
    #: What the largest replica may use, if it has a limit.
    memory_mb: int | None
    queued_seconds: float | None
    #: For how long the job had held its hosts when the scheduler said so.
    elapsed: float = 0.0
    #: False for a batch script on several hosts, as only the first has a supervisor.
    is_sampled: bool = True


class _SlotGpus:
    """One slot's GPU samples."""

    def __init__(self) -> None:
        self.percent_seconds = self.measured_seconds = 0.0
        #: For how long no replica ran in the slot.
        self.unused_seconds = 0.0
        self.peak_memory_mb = 0
        self.sampled_at = 0.0
        #: The first of the samples, up to the latest, that all showed 0%.
        self.idle_since = math.inf

    def add(self, sample: Sample, now: float) -> None:
        seconds, self.sampled_at = now - self.sampled_at, now
        self.idle_since = min(self.idle_since, now) if sample.get("gpu") == 0 else math.inf
        if "gpu" in sample:
            self.percent_seconds += sample["gpu"] * seconds
            self.measured_seconds += seconds
            self.peak_memory_mb = max(self.peak_memory_mb, sample["gpu_memory_mb"])


class Meter:
    """Every ``now`` is the seconds for which the job has run.

    :param slot_gpus: How many GPUs each slot asked for.
    """

    def __init__(self, allocated: Allocated, slot_gpus: list[int]) -> None:
        self.allocated, self._slot_gpus = allocated, slot_gpus
        self._totals: dict[int, Totals] = {}
        self._gpus = {slot: _SlotGpus() for slot, count in enumerate(slot_gpus) if count}

    def add(self, slot: int, totals: Totals, sample: Sample | None, now: float) -> None:
        self._totals[slot] = totals
        if sample and ("gpu" in sample or slot in self._gpus):
            self._gpus.setdefault(slot, _SlotGpus()).add(sample, now)

    def add_unused(self, running: Collection[int], seconds: float, now: float) -> None:
        """Count the last seconds at 0% for the slots in which nothing runs: spares, and those that have finished."""
        for slot, gpus in self._gpus.items():
            if slot not in running:
                gpus.unused_seconds += seconds
                gpus.sampled_at = min(gpus.sampled_at + seconds, now)

    def idle_seconds(self, slots: Iterable[int]) -> float:
        """Return for how long all GPUs of these slots were seen at 0%. A GPU that cannot be read is not idle."""
        held = [self._gpus[slot] for slot in slots if slot in self._gpus and self.allocated.is_sampled]
        return max(min((gpus.sampled_at - gpus.idle_since for gpus in held), default=0), 0)

    @property
    def reads_gpus(self) -> bool:
        return self.allocated.is_sampled and any(gpus.measured_seconds for gpus in self._gpus.values())

    def usage(self, now: float, wall_clock: float, saved_at: float | None) -> RunUsage:
        """Return the usage so far. ``saved_at`` is when the last checkpoint was written, by the same wall clock."""
        allocated = self.allocated
        totals = list(self._totals.values()) if allocated.is_sampled else []
        cpu_seconds = [each["cpu_seconds"] for each in totals if each["cpu_seconds"] is not None]
        peaks = [each["peak_memory_mb"] for each in totals if each["peak_memory_mb"]]
        weighted = [(self._slot_gpus[slot] or 1, gpus) for slot, gpus in self._gpus.items()]
        busy = sum(count * gpus.percent_seconds / 100 for count, gpus in weighted)
        measured = sum(count * (gpus.measured_seconds + gpus.unused_seconds) for count, gpus in weighted)
        return RunUsage(
            queued_seconds=allocated.queued_seconds,
            seconds=round(now, 2),
            unsaved_seconds=round(min(max(wall_clock - (saved_at or 0), 0), now), 2),
            until=round(wall_clock, 2),
            cpus=allocated.cpus,
            gpus=allocated.gpus,
            memory_mb=allocated.memory_mb,
            cpu_seconds=round(sum(cpu_seconds), 3) if peaks else None,
            peak_memory_mb=math.ceil(max(peaks)) if peaks else None,
            gpu_utilization=round(busy / measured, 4) if self.reads_gpus else None,
            peak_gpu_memory_mb=max(gpus.peak_memory_mb for _, gpus in weighted) if self.reads_gpus else None,
        )
