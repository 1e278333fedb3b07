"""The leader's side of measuring: it keeps the record's usage current, and acts on idle GPUs."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

from airflow_torchx.runtime.plan import slot_roles
from airflow_torchx.runtime.record import RunUsage, failure
from airflow_torchx.runtime.usage.meter import Meter

if TYPE_CHECKING:
    from airflow_torchx.runtime.allocation import Allocation
    from airflow_torchx.runtime.replica_group import ReplicaGroup
    from airflow_torchx.runtime.usage.sampler import Sample, Totals

IDLE_WARNING_SECONDS = 1800
#: A leader that is killed leaves its last figures, so they are renewed after 5% of the run, within these seconds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0
#: A leader that did not run for longer than this was suspended, which is not run time.
_LONGEST_STEP = 30.0
#: Seconds after which GPUs that were never read are not going to be.
_FIRST_READING_SECONDS = 300


class UsageTracker:
    """Measures one run of a job. A requeue starts another, after the ``earlier`` ones."""

    def __init__(self, allocation: Allocation, group: ReplicaGroup) -> None:
        self._plan, self._group = allocation.plan, group
        self._meter = Meter(allocation.allocated(), [role["gpus"] for role in slot_roles(self._plan)])
        self.earlier: list[RunUsage] = []
        self._current: RunUsage | None = None
        self._seconds, self._counted_to = self._meter.allocated.elapsed, time.monotonic()
        self._checked_at = 0.0
        self._warned_of_idling = self._warned_of_no_reading = False

    def add(self, slot: int, totals: Totals, sample: Sample | None) -> None:
        self._meter.add(slot, totals, sample, self._now())

    def runs(self, saved_at: float | None) -> list[RunUsage]:
        """Return the record's ``usage``. It seldom changes, as each change is a write to the shared disk."""
        now, group = self._now(), self._group
        pause = 1 if group.winding_down else min(max(now / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if not self._current or group.ended or now >= self._current["seconds"] + pause:
            self._current = self._meter.usage(now, time.time(), saved_at)
        return [*self.earlier, self._current]

    def check_gpus(self) -> None:
        """Warn of GPUs that are idle, and end the job once they have been for its ``idle_gpu_timeout``."""
        group, timeout = self._group, self._plan.get("idle_gpu_timeout")
        if not self._meter.allocated.gpus or group.winding_down:
            return
        running = {each.slot.number for each in group.replicas if each.state == "RUNNING"}
        before, self._checked_at = self._checked_at, self._now()
        self._meter.add_unused(running, self._checked_at - before, self._checked_at)
        idle = self._meter.idle_seconds(running)
        if timeout and idle >= timeout:
            message = f"the job's GPUs were idle for {timeout:g} s"
            group.notes.append(f"Stalled: {message}")
            group.interrupt(failure("stalled", message), "stop", grace=self._plan["grace"])
        elif idle >= IDLE_WARNING_SECONDS and not self._warned_of_idling:
            remedy = "" if timeout else ". Recovery(idle_gpu_timeout=...) ends such a job"
            group.notes.append(f"Warning: the job has held its GPUs at 0% for {idle // 60:.0f} minutes{remedy}")
        self._warned_of_idling = idle >= IDLE_WARNING_SECONDS
        if timeout and not (self._meter.reads_gpus or self._warned_of_no_reading):
            self._warn_of_no_reading()

    def _warn_of_no_reading(self) -> None:
        if not self._meter.allocated.is_sampled:
            why = "only the first of a batch script's hosts is sampled"
        elif self._now() > self._meter.allocated.elapsed + _FIRST_READING_SECONDS:
            why = "nvidia-smi does not tell the use of the job's GPUs"
        else:
            return
        self._warned_of_no_reading = True
        self._group.notes.append(f"Warning: idle_gpu_timeout cannot end this job, as {why}")

    def _now(self) -> float:
        before, self._counted_to = self._counted_to, time.monotonic()
        # Before its first record, the leader may spend minutes on unpacking the workspace.
        self._seconds += min(self._counted_to - before, _LONGEST_STEP if self._current else math.inf)
        return self._seconds
