"""``Recovery``: which failures of the cluster a task answers with a new job, and the decisions that follow from it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, get_type_hints

from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.status import Attempt
from airflow_torchx.models.validation import Boolean, Count, parsed_by, validate

_KINDS = ("out_of_memory", "preempted", "node_failure", "lost", "time_limit", "stalled", "transient")
_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGURG")


def _checkpoint_signal(value: object) -> str:
    if parsers.is_blank(value) or str(value).strip().lower() == "auto":
        return "auto"
    with suppress(ValueError):
        if (name := parsers.signal_name(value)) in _SIGNALS:
            return name
    raise ValueError(f"is not a signal that a trainer can save on; use auto or one of {', '.join(_SIGNALS)}")


_Signal = Annotated[str, parsed_by(_checkpoint_signal)]
_Duration = Annotated[
    float | timedelta | None, parsed_by(lambda v: None if parsers.is_blank(v) else parsers.seconds(v))
]


@dataclass(frozen=True)
class Recovery:
    """Resubmit a job that the cluster interrupted, within one Airflow try.

    A job that failed of a bug is never resubmitted. Each field that is named for a kind of failure counts the
    resubmits of one try for it; once they are spent, the task fails with that cause. Any field may be a template
    or another task's output. A bad value raises ``InvalidJob``.

    :param preempted: How many times to resubmit a job that the scheduler preempted.
    :param node_failure: How many times to resubmit a job after a host went down, stayed cut off or had a faulty device.
    :param lost: How many times to resubmit a job that vanished with no record of how it ended.
    :param time_limit: How many times to resubmit a job that reached its time limit. If it is above 0, the trainers
        get ``checkpoint_signal`` before the limit.
    :param stalled: How many times to resubmit a job that was ended by ``stall_timeout`` or ``idle_gpu_timeout``.
    :param checkpoint_signal: The name or number of the signal that asks the trainers to save a checkpoint. With
        ``"auto"``, each gets SIGUSR1 if it catches that, else SIGTERM if it catches that, else none.
    :param checkpoint_lead: How long before the time limit that signal is sent, as seconds, a timedelta or text such
        as ``"5 min"``. The default is 2 minutes, or a quarter of the time limit if that is less.
    :param stall_timeout: End the job when no replica has written output, a metric or a checkpoint for this long. It
        is written like ``checkpoint_lead``. By default, a silent job is left to run.
    :param avoid_failed_nodes: Whether to keep off hosts that failed, where the job still fits. That includes those
        that failed another such task on the same connection, within ``cfg["quarantine"]``.
    :param idle_gpu_timeout: End the job as stalled when all its GPUs have been at 0% for this long. It is written like
        ``checkpoint_lead``. By default, the task log only gets a warning, after 30 minutes.
    :param out_of_memory: How many times to resubmit a job that ran out of host memory, each time with twice as much,
        or as much as the site allows. A job that ran out of GPU memory is never resubmitted.
    :param transient: How many times to resubmit a job that died of a passing fault of the network or a file system.
    """

    preempted: Count = 10
    node_failure: Count = 3
    lost: Count = 1
    time_limit: Count = 0
    stalled: Count = 0
    checkpoint_signal: _Signal = "auto"
    checkpoint_lead: _Duration = None
    stall_timeout: _Duration = None
    avoid_failed_nodes: Boolean = True
    idle_gpu_timeout: _Duration = None
    out_of_memory: Count = 0
    transient: Count = 2

    def __post_init__(self) -> None:
        self._validate(rendered=False)

    def _validate(self, *, rendered: bool) -> None:
        """Parse the fields one by one, as one that holds a template or an XComArg has no value until it is rendered."""
        for name, kind in get_type_hints(Recovery, include_extras=True).items():
            value = getattr(self, name)
            needs_rendering = (
                parsers.is_template(value) if isinstance(value, str) else hasattr(value, "iter_references")
            )
            if rendered or not needs_rendering:
                object.__setattr__(self, name, validate(kind, value, f"Recovery.{name}"))


def read_recovery(value: object) -> Recovery | None:
    """Validate a task's rendered ``recovery``. It may be a dict, which is all that a DAG made from YAML can hold."""
    return None if parsers.is_blank(value) else parsers.parse("recovery", value, _recovery)


def _recovery(value: object) -> Recovery:
    if not isinstance(value, (Recovery, Mapping, str)):
        raise ValueError("is not a Recovery; write Recovery(), with any budgets as keywords")
    given = vars(value) if isinstance(value, Recovery) else collection_parsers.mapping(value)
    for key in given.keys() - Recovery.__annotations__.keys():
        raise ValueError(f"has the unknown key {key!r}; {parsers.suggestion(key, Recovery.__annotations__)}")
    recovery = Recovery(**given)
    recovery._validate(rendered=True)
    return recovery


def budget(recovery: Recovery | None, kind: str | None) -> int:
    """Return how many resubmits one try has for failures of this kind."""
    return int(getattr(recovery, kind)) if recovery and kind in _KINDS else 0


def may_resubmit(recovery: Recovery | None, attempts: Sequence[Attempt]) -> bool:
    """Return whether to resubmit, given this try's ended jobs, oldest first."""
    kind = attempts[-1]["kind"]
    return sum(attempt["kind"] == kind for attempt in attempts) <= budget(recovery, kind)


def hosts_to_avoid(
    recovery: Recovery | None, attempts: Sequence[Attempt], others: Sequence[str] = ()
) -> tuple[str, ...]:
    """Return the hosts that ended the task's jobs, of any try, newest first, and then the ``others`` that failed."""
    if not (recovery and recovery.avoid_failed_nodes):
        return ()
    hosts = (attempt["host"] for attempt in reversed(attempts) if attempt["kind"] == "node_failure")
    return tuple(dict.fromkeys(host for host in (*hosts, *others) if host))
