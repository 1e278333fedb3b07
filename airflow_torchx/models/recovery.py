"""Which of the cluster's faults a task heals by itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import TYPE_CHECKING

from airflow_torchx.models import structured, typed

if TYPE_CHECKING:
    from airflow_torchx.models.status import Attempt

_KINDS = ("preempted", "node_failure", "lost", "time_limit", "stalled")
_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGURG")


@dataclass(frozen=True)
class Recovery:
    """Resubmit a job that the cluster interrupted, within one Airflow try. An error in the program never is.

    :param preempted: Resubmits after a preemption.
    :param node_failure: Resubmits after a host went down.
    :param lost: Resubmits after the job vanished with no outcome.
    :param time_limit: Resubmits after the time limit. Above 0, the trainers get ``checkpoint_signal`` beforehand.
    :param stalled: Resubmits after ``stall_timeout``.
    :param checkpoint_signal: The signal that asks the trainers to save. With ``"auto"``, each gets SIGUSR1 if it
        catches that, else SIGTERM if it catches that, else none.
    :param checkpoint_lead: How long before the time limit. By default 2 minutes, or a quarter of a shorter limit.
    :param stall_timeout: End the job when no replica writes output, a metric or a checkpoint for this long.
    :param avoid_failed_nodes: Keep later jobs of the task off a host that failed.
    """

    preempted: int = 10
    node_failure: int = 3
    lost: int = 1
    time_limit: int = 0
    stalled: int = 0
    checkpoint_signal: str = "auto"
    checkpoint_lead: float | timedelta | None = None
    stall_timeout: float | timedelta | None = None
    avoid_failed_nodes: bool = True

    def __post_init__(self) -> None:
        self._parse(rendered=False)

    def _parse(self, *, rendered: bool) -> None:
        """Read the fields. One that holds a template or an XComArg has no value until it is rendered."""
        parsers = {
            **dict.fromkeys(_KINDS, typed.count),
            "checkpoint_signal": _checkpoint_signal,
            "checkpoint_lead": _optional_seconds,
            "stall_timeout": _optional_seconds,
            "avoid_failed_nodes": typed.boolean,
        }
        for name, parser in parsers.items():
            value = getattr(self, name)
            if rendered or not _is_late(value):
                object.__setattr__(self, name, typed.parse(f"Recovery.{name}", value, parser))


def read_recovery(value: object) -> Recovery:
    """Read a rendered ``Recovery``, or the same as a dict, which is all that a DAG made from YAML can hold."""
    if not isinstance(value, (Recovery, Mapping, str)):
        raise ValueError("is not a Recovery; write Recovery(), with any budgets as keywords")
    given = vars(value) if isinstance(value, Recovery) else structured.mapping(value)
    names = [field.name for field in fields(Recovery)]
    for key in given.keys() - set(names):
        raise ValueError(f"has the unknown key {key!r}; {typed.suggestion(key, names)}")
    recovery = Recovery(**given)
    recovery._parse(rendered=True)
    return recovery


def budget(recovery: Recovery | None, kind: str | None) -> int:
    """Return how many resubmits one try has for failures of this kind."""
    return int(getattr(recovery, kind)) if recovery and kind in _KINDS else 0


def may_resubmit(recovery: Recovery | None, attempts: Sequence[Attempt]) -> bool:
    """Decide on another job, given this try's ended jobs, oldest first."""
    kind = attempts[-1]["kind"]
    return sum(attempt["kind"] == kind for attempt in attempts) <= budget(recovery, kind)


def hosts_to_avoid(recovery: Recovery | None, attempts: Sequence[Attempt]) -> tuple[str, ...]:
    """Return the hosts that failed under the task's jobs, of any try, newest first."""
    if not (recovery and recovery.avoid_failed_nodes):
        return ()
    hosts = (attempt["host"] for attempt in reversed(attempts) if attempt["kind"] == "node_failure")
    return tuple(dict.fromkeys(host for host in hosts if host))


def _is_late(value: object) -> bool:
    return typed.is_template(value) if isinstance(value, str) else hasattr(value, "iter_references")


def _optional_seconds(value: object) -> float | None:
    return None if typed.is_blank(value) else typed.seconds(value)


def _checkpoint_signal(value: object) -> str:
    if typed.is_blank(value) or str(value).strip().lower() == "auto":
        return "auto"
    with suppress(ValueError):
        if (name := typed.signal_name(value)) in _SIGNALS:
            return name
    raise ValueError(f"is not a signal that a trainer can save on; use auto or one of {', '.join(_SIGNALS)}")
