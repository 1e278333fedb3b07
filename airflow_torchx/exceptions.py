"""Everything that this provider raises. Each kind of failure has a class, for a retry policy to tell apart."""

from __future__ import annotations

from typing import ClassVar


class TorchXError(Exception):
    """The base of all our errors."""


class InvalidJob(TorchXError):
    """We or the scheduler refused the job. Nothing was queued, and trying again will not help."""


class ClusterUnreachable(TorchXError):
    """The cluster did not answer. This says nothing about its jobs."""


class QueueFull(TorchXError):
    """The scheduler takes no more jobs until some of those that it has are over. Tasks and hooks wait for that."""


class DiskFull(TorchXError):
    """The disk or the quota of ``cfg["job_root"]`` has no room. Nothing was queued, and a later try may succeed."""


class BuildInterrupted(TorchXError):
    """The build of ``requirements`` was killed, or an index did not answer. Nothing was queued; a retry may succeed."""


class JobOnAnotherHost(TorchXError):
    """A ``local`` job was started on a host whose disk this one cannot see. The job may still be running."""


class TransferFailed(TorchXError):
    """An input or an output could not be copied. A retry continues the copy, and does not run a finished job again."""


class OutputMissing(TorchXError):
    """The job succeeded, but did not write one of its outputs. Trying again will not help."""


class JobFailed(TorchXError):
    """The job ended without success. The message's first line is the cause."""

    kind: ClassVar[str]

    @staticmethod
    def of_kind(kind: str) -> type[JobFailed]:
        """Return the subclass for an ``error.kind``."""
        return next(subclass for subclass in JobFailed.__subclasses__() if subclass.kind == kind)


class ApplicationFailed(JobFailed):
    """The program failed by itself."""

    kind = "application"


class OutOfMemory(JobFailed):
    """The job ran out of host or GPU memory."""

    kind = "out_of_memory"


class TimeLimitReached(JobFailed):
    """The job met its time limit."""

    kind = "time_limit"


class Preempted(JobFailed):
    """The scheduler took the job's resources away."""

    kind = "preempted"


class NodeFailed(JobFailed):
    """A host of the job went down, or one of its devices is at fault."""

    kind = "node_failure"


class TransientFailure(JobFailed):
    """The program died of a passing fault of the network or the file system. No host is to blame."""

    kind = "transient"


class Stalled(JobFailed):
    """The job was silent for longer than ``Recovery.stall_timeout``."""

    kind = "stalled"


class JobLost(JobFailed):
    """The job is gone, and nothing says how it ended."""

    kind = "lost"


class QueueTimeout(JobFailed):
    """The job did not start within ``queue_timeout``, nor did that of any of the ``fallbacks``."""

    kind = "queue_timeout"


class JobCancelled(JobFailed):
    """Someone cancelled the job."""

    kind = "cancelled"
