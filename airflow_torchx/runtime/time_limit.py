"""The job's time limit, and the checkpoint signal that comes ahead of it."""

from __future__ import annotations

import math
from collections.abc import Iterable

from airflow_torchx.runtime.allocation import Allocation
from airflow_torchx.runtime.record import failure
from airflow_torchx.runtime.replica_group import ReplicaGroup

_DEFAULT_CHECKPOINT_LEAD = 120
#: The fewest seconds between two questions to the scheduler.
_ASK_INTERVAL = 5
_NO_HANDLER = (
    "The time limit is near, but no training process {why}, so the job runs on and may lose its unsaved work. To save"
    " in time, handle SIGUSR1 or SIGTERM in the program; for Hugging Face's Trainer, set enable_jit_checkpoint=True"
)


class TimeLimit:
    """Tracks the limit on the loop's clock, and interrupts the replica group once a trainer is signalled."""

    def __init__(self, allocation: Allocation, group: ReplicaGroup) -> None:
        self._allocation, self._group, self._plan = allocation, group, allocation.plan
        self._end = math.inf
        self._next_ask = 0.0
        #: The checkpoint signal that is still to be sent, and how long before the end.
        self._signal, self._lead = self._plan["checkpoint_signal"], 0.0
        self._unanswered: set[int] = set()
        self._sent: set[str] = set()

    def start(self, left: float, spent: float) -> None:
        """Start with the seconds that the job had, and those that went by before the loop's clock ran."""
        self._end = left - spent
        self._lead = self._plan["checkpoint_lead"] or min(_DEFAULT_CHECKPOINT_LEAD, left / 4)

    def tick(self, now: float) -> None:
        warning = self._allocation.warning_seconds()
        if self._group.started and warning and now >= self._end - warning:
            self._allocation.watch_for_warning()
        if self._group.started and self._signal and self._is_within(self._lead, now):
            name, self._signal = self._signal, None
            self._ask_to_save(name)
        if now >= self._end and not self._allocation.enforces_limits:
            error = failure("time_limit", "the job reached its time limit")
            self._group.interrupt(error, "stop", grace=self._plan["grace"])

    def is_near(self, now: float) -> bool:
        """Return whether a signal that comes now can be the scheduler's, for the time limit."""
        return self._is_within(self._allocation.warning_seconds() + 1, now)

    def on_user_signal(self, name: str, now: float) -> None:
        """Handle a signal that is meant for the program. Near the limit, it is the warning that was asked for."""
        if self._allocation.warning_seconds() and not self._group.interrupted:
            self._refresh(now)  # The limit may also have been cut short.
            if self.is_near(now):
                self._on_warning(name)

    def before_exit(self) -> None:
        """Find out whether the warning reached processes that run below no supervisor."""
        if not self._group.interrupted and self._allocation.was_warned():
            self._on_warning("its signal")

    def on_signals_sent(self, slot: int | None, sent: Iterable[str]) -> None:
        """Note the checkpoint signals that the supervisor in ``slot``, or the allocation, has sent."""
        for name in sorted(set(sent) - self._sent):
            self._sent.add(name)
            self._group.notes.append(f"The time limit is near: sent {name} to the training processes")
            self._interrupt()
        if slot in self._unanswered:
            self._unanswered.remove(slot)
            if not self._unanswered and not self._sent:
                why = "catches SIGUSR1 or SIGTERM" if self._plan["checkpoint_signal"] == "auto" else "was found"
                self._group.notes.append(_NO_HANDLER.format(why=why))

    def _ask_to_save(self, name: str) -> None:
        # A server that stopped would keep the trainers from saving.
        self._group.broadcast("save", helpers=False, signal=name)
        self._unanswered = {order.slot for order in self._group.orders if order.topic == "save"}
        outcome = self._allocation.ask_to_save(name)
        self.on_signals_sent(None, outcome.sent)
        if outcome.fault:
            self._group.notes.append(f"The time limit is near, but the checkpoint signal failed: {outcome.fault}")
            self._unanswered.clear()
        if outcome.uncertain:
            self._interrupt()

    def _on_warning(self, name: str) -> None:
        self._group.notes.append(f"The time limit is near: the scheduler sent {name}, as the job had asked")
        self._interrupt()

    def _interrupt(self) -> None:
        self._group.interrupt(failure("time_limit", "the job was stopped ahead of its time limit"))

    def _is_within(self, seconds: float, now: float) -> bool:
        if now >= self._end - seconds:
            self._refresh(now)
        return now >= self._end - seconds

    def _refresh(self, now: float) -> None:
        """Ask the scheduler for the limit again, as an admin may have changed it."""
        if now < self._next_ask:
            return
        self._next_ask = now + _ASK_INTERVAL
        left = self._allocation.current_seconds_left(now)
        if left is not None:
            if now + left > self._end + 30 and not self._group.winding_down:
                self._group.notes.append("The time limit was extended")
            self._end = now + left
