"""``ClusterClient``, the interface through which the layers above use any cluster."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import handle_of
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.event_files import Events, Positions
from airflow_torchx.runtime.record import Manifest
from airflow_torchx.runtime.text import readable

T = TypeVar("T")

#: The label that names the task instance of a job. Its value is shaped like a key.
TASK_LABEL = "task_instance"

_PAGE = 1 << 20
#: A followed log is read each second. The scheduler is polled less and less often, down to this interval.
_MAX_POLL_INTERVAL = 10.0


class Submission(NamedTuple):
    app_id: str
    #: None if the key was withdrawn before it had a job.
    scheduler_id: str | None
    #: Whether the key had its job already.
    adopted: bool

    @property
    def withdrawn(self) -> bool:
        return self.scheduler_id is None


class LogRange(NamedTuple):
    """A part of a replica's ``combined``, ``stdout``, ``stderr``, ``metrics`` or ``usage`` stream."""

    app_id: str
    #: As in ``worker/0``.
    replica: str
    offset: int
    limit: int
    stream: str = "combined"
    #: If more than ``limit`` bytes follow the offset, read the last ones and not the first.
    newest: bool = False


class LogChunk(NamedTuple):
    start: int
    data: bytes
    #: The length of the whole stream so far.
    size: int

    @property
    def end(self) -> int:
        return self.start + len(self.data)


def newest_job(manifests: Iterable[Manifest], task: str) -> Manifest | None:
    of_task = [manifest for manifest in manifests if manifest["labels"].get(TASK_LABEL) == task]
    return max(of_task, key=lambda manifest: manifest["created"], default=None)


class ClusterClient(ABC):
    """Submits, follows and cancels the jobs of one cluster. ``NativeClient`` and ``TorchXClient`` implement it.

    Every method may raise ``ClusterUnreachable``. Only ``start``, and ``lines`` with ``follow``, wait out an outage.
    """

    cluster: Cluster

    def handle(self, app_id: str) -> str:
        return handle_of(self.cluster.scheduler, app_id)

    @abstractmethod
    def app_id_for(self, key: str) -> str | None:
        """Return the id that the key's job has or will have, or None if the scheduler chooses it."""

    @abstractmethod
    def preview(self, job: JobSpec, key: str) -> str:
        """Return what ``start`` would send, secrets masked."""

    @abstractmethod
    def start(self, job: JobSpec, key: str) -> Submission:
        """Submit the job, unless the key has one already. After ``QueueFull``, call this again with the same key."""

    @abstractmethod
    def statuses(self, app_ids: Sequence[str]) -> dict[str, JobStatus]:
        """Return many jobs' statuses from one batch. An ending that is not confirmed yet is UNKNOWN."""

    @abstractmethod
    def read(self, ranges: Sequence[LogRange]) -> list[LogChunk]:
        """Read many parts of logs in one batch. A stream that does not exist yet is empty.

        Where several jobs have much to read, the last of them may get nothing until they are asked for again.
        """

    @abstractmethod
    def stop(self, app_id: str, *, ended: bool = False) -> None:
        """Make sure that the job ends and never starts again, even if it is not queued yet. Do not wait for that.

        With ``ended``, the job is believed to be over: it keeps its outcome, and does not count as cancelled.
        """

    @abstractmethod
    def manifests(self, app_ids: Sequence[str] | None = None) -> list[Manifest]:
        """Return the manifests of these jobs, or of all our jobs that the cluster remembers."""

    @abstractmethod
    def request(self, app_id: str) -> str | None:
        """Return what the scheduler was sent, secrets masked."""

    def bar_start(self, app_id: str) -> bool:
        """Return whether the job has yet to start. Where it can be done, this also keeps its program from running."""
        return not self.statuses([app_id])[app_id].started

    def counted_jobs(self) -> dict[str, bool]:
        """Return the ids of all this user's recent jobs, each with whether it counts towards a limit on queued jobs."""
        return {}

    def latest_job(self, task: str) -> Manifest | None:
        """Return the manifest of the newest job whose ``TASK_LABEL`` is ``task``."""
        return newest_job(self.manifests(), task)

    def read_events(self, app_id: str, positions: Positions, *, search: bool, ended: bool) -> Events:
        """Read on in the job's TensorBoard files. With ``search``, first look for new ones."""
        return Events(data=b"", positions=positions, behind=False)

    def local_host_for(self, app_id: str) -> str | None:
        """Return this host's name if a new job would run on it. The caller stores the name with the job's key."""
        return None

    def check_host(self, app_id: str, host: str | None) -> None:  # noqa: B027 - most clusters look alike from all hosts.
        """Raise ``JobOnAnotherHost`` if a job that runs on ``host`` cannot be seen from here."""

    def lines(
        self, app_id: str, replica: str, stream: str = "combined", *, regex: str | None = None, follow: bool = False
    ) -> Iterator[str]:
        """Yield a replica's lines with their line ends, in constant memory: one over 1 MiB comes in pieces."""
        try:
            wanted = re.compile(regex or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidJob(f"regex={regex!r} is not a regular expression: {error}") from None
        return filter(wanted.search, map(readable, self._raw_lines(app_id, replica, stream, follow)))

    def _raw_lines(self, app_id: str, replica: str, stream: str, follow: bool) -> Iterator[bytes]:
        def ask(question: Callable[[], T]) -> T:
            return retry_during_outage(question, self.cluster.options.outage_limit) if follow else question()

        offset, unfinished = 0, b""
        began = next_poll = time.monotonic()
        while True:
            (chunk,) = ask(partial(self.read, [LogRange(app_id, replica, offset, _PAGE, stream)]))
            offset = chunk.end
            *whole, unfinished = (unfinished + chunk.data).split(b"\n")
            yield from (line + b"\n" for line in whole)
            drained = not chunk.data or chunk.end >= chunk.size
            if unfinished and (len(unfinished) >= _PAGE or (drained and not follow)):
                yield unfinished
                unfinished = b""
            if drained and not follow:
                return
            if drained:
                time.sleep(1)
            if drained and (now := time.monotonic()) >= next_poll:
                next_poll = now + min((now - began) / 4, _MAX_POLL_INTERVAL)
                status = ask(partial(self.statuses, [app_id]))[app_id]
                follow = status.exists and not status.ended  # Once it has ended, one more read has the rest.
