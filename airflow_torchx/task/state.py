"""What a task keeps in Airflow's database: the task state, which outlives its tries, and its trigger's event."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict

from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.job_spec import MoreMemory

STORE_KEY = "torchx"
#: An XCom for the report: the ``Attempt`` of a job that outlived its task's last worker, and so is not in the state.
LAST_JOB_KEY = "_torchx_last_job"
SUBMITTER_LABEL = "submitter"
#: Tasks outlive upgrades: ``decode`` must open every released version.
VERSION = 1
#: The version of the trigger's arguments and of its event. Both wait in Airflow's database through upgrades.
TRIGGER_VERSION = 1
#: The fields that are stored under another key than their name.
_STORED_KEYS = {"try_info": "turn", "cluster": "place", "end_state": "ending", "marked_for_cancel": "condemned"}

_Stored = TypeVar("_Stored", bound="Stored")


class Stored(BaseModel):
    model_config = ConfigDict(
        frozen=True, defer_build=True, populate_by_name=True, alias_generator=lambda name: _STORED_KEYS.get(name, name)
    )

    def updated(self: _Stored, **changes: Any) -> _Stored:
        return self.model_copy(update=changes)


class ClusterRef(Stored):
    """How any process finds the cluster that a job went to. It holds no secret."""

    conn_id: str | None
    scheduler: str
    cfg: dict[str, Any]


class TryInfo(Stored):
    """Airflow's counters for one try."""

    try_number: int
    max_tries: int
    retries: int
    #: How often any task of the DAG run was cleared.
    clears: int = 0
    #: Airflow gives the task instance a new trace context at each clear, and at no other time.
    trace: str | None = None

    @property
    def is_last(self) -> bool:
        return self.try_number > self.max_tries


class SubmittedJob(Stored):
    """The task's latest job. It is saved before the job is submitted."""

    #: None for a job that the task only watches.
    key: str | None
    cluster: ClusterRef
    lineage: str
    try_number: int
    #: None until it is submitted, on schedulers that choose the id themselves.
    handle: str | None
    scheduler_id: str | None = None
    submitted: bool = False
    #: A try began to cancel it, so no later try may adopt it. Any other cancel is a person's.
    marked_for_cancel: bool = False
    #: The state in which it was seen to end.
    end_state: str | None = None
    #: Its failure leaves the task no retry. If one comes all the same, Airflow never heard of that failure.
    final: bool = False
    #: The host of a ``local`` job.
    host: str | None = None
    #: A digest of the host that the connection named when the job was submitted.
    endpoint: str | None = None
    #: Where it went: 0 for the task's own cluster, and 1 for the first of its fallbacks.
    fallback: int = 0
    #: Its cluster's ``storage``.
    storage: str | None = None
    #: When it was queued or first met a limit, in seconds since the epoch. ``queue_timeout`` counts from here.
    since: float | None = None
    #: The limit for which the scheduler has not taken it yet.
    refused: str | None = None
    #: It was seen to start. Only a task with a ``queue_timeout`` notes that.
    started: bool = False
    #: Why a try began to withdraw it, at its ``queue_timeout``.
    withdrawn: str | None = None

    @property
    def where(self) -> dict[str, Any]:
        """The keys of an attempt that say where its job went."""
        return {"torchx_conn_id": self.cluster.conn_id, "cfg": self.cluster.cfg, "fallback": self.fallback}

    @property
    def name(self) -> str:
        return f"{self.cluster.scheduler} job {self.scheduler_id or (self.handle or '').rpartition('/')[2] or self.key}"


class TaskState(Stored):
    version: int = VERSION
    try_info: TryInfo
    #: When this try began, in seconds since the epoch. Its deadline counts from here.
    started: float
    #: Names the checkpoint folder. It is the same across resubmits and retries, and new after a clear.
    lineage: str
    job: SubmittedJob | None = None
    #: An ``Attempt`` for each ended job of the lineage, oldest first, and how many are of earlier tries.
    attempts: tuple[Any, ...] = ()
    inherited: int = 0
    #: The hosts that were found at fault under those jobs, newest first, also if a spare took over.
    failed_hosts: tuple[str, ...] = ()
    more_memory: MoreMemory = MoreMemory()
    #: How many of the latest jobs met their time limit, and changed nothing in a checkpoint folder that was in use.
    jobs_without_progress: int = 0
    #: The latest attempts of earlier lineages. The report counts what they used.
    cleared: tuple[Any, ...] = ()
    #: How far this try has shown the job's log, as of the last time that it gave up its worker.
    cursor: dict[str, Any] | None = None
    #: When the trigger that has the job is to cancel it. It is saved beforehand, as a trigger cannot write here.
    cancel_at: float | None = None
    #: Why the task itself cancelled a job, by handle. The scheduler cannot tell that from a person's cancel.
    cancel_reasons: dict[str, str] = {}
    #: The cluster of each of ``attempts``, by handle.
    clusters: dict[str, ClusterRef] = {}
    #: The ``storage`` of the last cluster on which a job of the lineage may have started.
    checkpoints_on: str | None = None

    def cluster_of(self, handle: str) -> ClusterRef | None:
        """Return the cluster that one of the task's jobs went to. Release 0.1.0 kept only the latest job's."""
        return self.job.cluster if self.job and self.job.handle == handle else self.clusters.get(handle)

    @property
    def history(self) -> list[str]:
        """One line for each of the task's jobs, for an error message. It is empty if there was only one job."""
        lines = (f"{each['handle']} {each['kind'] or each['state']}: {each['message'] or ''}" for each in self.attempts)
        numbered = [f"  {number}. {line.splitlines()[0]}" for number, line in enumerate(lines, 1)]
        return ["This task's jobs:", *numbered] if len(numbered) > 1 else []


class Submitter(Stored):
    """The part of the task state that a job carries in a label, so that a lost state can be rebuilt."""

    key: str
    try_info: TryInfo
    started: float
    lineage: str
    fallback: int = 0
    checkpoints_on: str | None = None


class Outcome(Stored):
    """The trigger's event. It stays small: the worker fetches the result, the traceback and the last lines itself."""

    version: int = TRIGGER_VERSION
    why: Literal["ended", "deadline", "unreachable", "not_started", "room"]
    cursor: dict[str, Any]
    state: str = "UNKNOWN"
    error: Any = None
    problem: str = ""

    @property
    def leaves_job_running(self) -> bool:
        """Whether the job may still be running, and is left for a worker to deal with."""
        return self.why not in ("ended", "deadline") or bool(self.error and self.error["kind"] == "lost")


def encode(state: TaskState) -> dict[str, Any]:
    return state.model_dump(mode="json", by_alias=True)


def decode(value: object) -> TaskState | None:
    """Read the stored value. An unreadable one is an error, as starting over could run a job twice."""
    if value is None:
        return None
    try:
        if isinstance(value, dict) and value.get("version") == VERSION:
            return TaskState.model_validate(value)
        problem = f"it is not of version {VERSION}, so a newer airflow-provider-torchx may have written it"
    except ValueError as error:
        problem = str(error)
    remedy = "Upgrade this worker, or make sure that the task's job has ended and delete the key"
    raise TorchXError(f"The task state {STORE_KEY!r} cannot be read: {problem}. {remedy}")
