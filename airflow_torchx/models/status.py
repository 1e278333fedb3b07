"""A job's status, and the exception for a failed one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from torchx.specs import AppState

from airflow_torchx.exceptions import JobFailed
from airflow_torchx.models.usage import Usage, unmeasured
from airflow_torchx.runtime.each.files import Entry
from airflow_torchx.runtime.record import (
    Event,
    Failure,
    Progress,
    ReplicaRecord,
    RunUsage,
    UnfinishedItem,
    replica_name,
)

ENDED = (AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED)


class Attempt(TypedDict):
    """One job of a task, and why it ended."""

    handle: str
    scheduler_id: str | None
    state: str
    kind: str | None
    message: str | None
    host: str | None
    #: The attempts that release 0.1.0 stored have none of these three.
    usage: Usage
    #: Of the largest replica.
    allocated_memory_mb: int | None
    ended_at: float | None


@dataclass(frozen=True)
class JobStatus:
    """A job's state at one moment, and its outcome once it has ended.

    :param handle: The job's handle.
    :param state: TorchX's ``AppState``. It is UNKNOWN while the job cannot be seen, or its ending is being confirmed.
    :param reason: Why the job is pending, or why its state is unknown.
    :param error: The cause, if the job failed or was cancelled.
    :param result: What the job wrote to its result file.
    :param replicas: Each replica's role, number, host, state and exit code.
    :param scheduler_id: The scheduler's own id for the job.
    :param job_dir: The job's folder on the cluster.
    :param checkpoint_dir: The folder that the job was given for its checkpoints.
    :param events: What has happened to the job: where it started, its restarts and its requeues.
    :param restarts: How often its replicas were restarted.
    :param exists: False if neither the scheduler nor the job store knows this handle.
    :param unreadable: True if the job's folder cannot be read just now, so that the job may exist after all.
    :param progress: For a job with items, how many are done, running, failed and waiting, and the time left.
    :param items: The items that did not succeed, once the job has ended. None if it was killed before it could tell.
    :param elements: For an array, the state of each element, as ``Job.items`` returns it.
    :param usage: What the job has used so far, at its connection's prices.
    :param runs: The figures behind ``usage``, for each time that the scheduler started the job.
    :param ended_at: When the job ended, in seconds since the epoch, if that is known.
    :param made_progress: Whether the job changed its checkpoint folder, or None if it is unused or that is not known.
    :param failed_hosts: Why each host that failed under the job did so, also if a spare took its place.
    :param estimated_start: When the scheduler expects a pending job to start, in seconds since the epoch, if it says.
    """

    handle: str
    state: AppState
    reason: str = ""
    error: Failure | None = None
    result: Any = None
    replicas: Sequence[ReplicaRecord] = ()
    scheduler_id: str | None = None
    job_dir: str | None = None
    checkpoint_dir: str | None = None
    events: Sequence[Event] = ()
    restarts: int = 0
    exists: bool = True
    unreadable: bool = False
    progress: Progress | None = None
    items: list[UnfinishedItem] | None = field(default_factory=list)
    elements: Sequence[Entry] = field(default=(), repr=False)
    usage: Usage = field(default_factory=unmeasured)
    runs: Sequence[RunUsage] = ()
    ended_at: float | None = None
    made_progress: bool | None = None
    failed_hosts: Mapping[str, str] = field(default_factory=dict)
    estimated_start: float | None = None
    #: Fetches that many last lines of each replica. Logs are large, so only ``to_dict`` asks for them.
    _tails: Callable[[JobStatus, int], dict[str, str]] | None = field(default=None, repr=False, compare=False)

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def started(self) -> bool:
        """Whether the job is known to have started, even if it has been requeued since."""
        return self.state in (AppState.RUNNING, AppState.SUCCEEDED) or any(each["host"] for each in self.replicas)

    @property
    def host_failures(self) -> dict[str, str]:
        """The cause for each host that failed: the one that ended the job, and those in its record."""
        error = self.error if self.error and self.error["kind"] == "node_failure" else None
        return {**({error["host"]: error["message"]} if error and error["host"] else {}), **self.failed_hosts}

    def attempt(self) -> Attempt:
        error = self.error
        return Attempt(
            handle=self.handle,
            scheduler_id=self.scheduler_id,
            state=self.state.name,
            kind=error["kind"] if error else None,
            message=error["message"] if error else None,
            host=error["host"] if error else None,
            usage=self.usage,
            allocated_memory_mb=self.runs[-1]["memory_mb"] if self.runs else None,
            ended_at=self.ended_at,
        )

    def to_dict(self, log_lines: int = 100) -> dict[str, Any]:
        """Return the keys that a task pushes to XCom, as plain JSON, with each replica's last ``log_lines`` lines."""
        return {
            "handle": self.handle,
            "state": self.state.name,
            "logs": self._tails(self, log_lines) if self._tails else {},
            "result": self.result,
            "error": self.error and {**self.error, "hint": self.error.get("hint")},
            "items": self.items,
            "replicas": list(self.replicas),
            "scheduler_id": self.scheduler_id,
            "job_dir": self.job_dir,
            "checkpoint_dir": self.checkpoint_dir,
            "outputs": {},
            "attempts": [self.attempt()],
            "usage": self.usage,
        }


def headline(error: Failure) -> str:
    """Return the cause in one line: ``worker/1 on n2: ValueError: bad batch``."""
    who = replica_name(error["role"], error["replica"]) if error["role"] and error["replica"] is not None else None
    where = " on ".join(part for part in (who, error["host"]) if part)
    cause = error["message"].partition("\n")[0]
    return f"{where}: {cause}" if where else cause


def exception_for(error: Failure, *notes: str) -> JobFailed:
    """Return the exception of the failure's kind: its headline, then the hint, the notes and the traceback."""
    hint = error.get("hint")
    lines = (headline(error), hint and f"Hint: {hint}", *notes, error["traceback"])
    return JobFailed.of_kind(error["kind"])("\n".join(line for line in lines if line))
