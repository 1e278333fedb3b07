"""A job's folder: the name of every file in it, and the formats of the manifest and the record."""

from __future__ import annotations

import functools
import json
import os
import re
import time
from typing import Any, TypedDict, cast

from airflow_torchx.runtime import uncached
from airflow_torchx.runtime.atomic_files import read, reserve_of
from airflow_torchx.runtime.plan import Plan

#: The format of the manifest, the plan and the record. Jobs outlive upgrades: readers must open every released version.
VERSION = 1

#: Why a key was withdrawn: someone stopped the job, or it had ended and must not come back.
CANCELLED, REVOKED = "cancelled", "revoked"
#: The claim on a key whose job was too late to start. No job has this id.
UNCLAIMABLE = "nobody"
#: The other reason for a run to stop: the scheduler has started the job again elsewhere.
REQUEUED = "requeued"
#: The reasons for which a run is killed with no grace period, as another is about to take its place.
REPLACED = (REQUEUED, REVOKED)
#: Seconds within which a cut-off host kills its programs, once its link is given up or its job is replaced.
FENCE_SECONDS = 15.0

#: Bytes that are set aside for a job's last record, so that it fits on a full disk.
OUTCOME_ROOM = 64 * 1024

RECORD = "status.json"
LOGS = ("combined", "stdout", "stderr")
STREAMS = {
    **{name: f"{name}.log" for name in LOGS},
    "metrics": "metrics.jsonl",
    "usage": "usage.jsonl",
    "events": "events.jsonl",
}
#: The folder of a sweep's files. It takes a replica's place in naming one of them as a stream.
ITEMS = "items"


class Failure(TypedDict):
    kind: str
    message: str
    role: str | None
    replica: int | None
    host: str | None
    exit_code: int | None
    traceback: str | None
    #: Which memory ran out, ``host`` or ``gpu``. It is None for the other kinds, and the records of 0.1.0 lack it.
    memory: str | None
    #: What to do about it, if the error is a known one. The records of 0.1.0 lack it.
    hint: str | None


class ReplicaRecord(TypedDict):
    role: str
    replica: int
    host: str | None
    state: str
    exit_code: int | None


class Event(TypedDict):
    time: float
    text: str


class Progress(TypedDict):
    """How many of a job's items are in each state."""

    total: int
    done: int
    running: int
    failed: int
    waiting: int
    #: An estimate, once an item has ended.
    seconds_left: float | None


class UnfinishedItem(TypedDict):
    index: int
    state: str
    exit_code: int | None
    message: str | None


class RunUsage(TypedDict):
    """What a job used between one start and its end or requeue. None was not measured."""

    queued_seconds: float | None
    seconds: float
    #: Those of them since the checkpoint folder last changed.
    unsaved_seconds: float
    #: When these figures were taken, by the leader's clock.
    until: float
    #: What was allocated: in all, and the memory of the largest replica.
    cpus: int
    gpus: int
    memory_mb: int | None
    cpu_seconds: float | None
    peak_memory_mb: int | None
    gpu_utilization: float | None
    peak_gpu_memory_mb: int | None


class ArrayManifest(TypedDict):
    #: Of all elements, also those that succeeded in earlier jobs.
    indices: list[int]
    allow_failures: int
    #: Whether an element that meets its time limit is to go on in the next job, and so has not failed.
    resumes_at_time_limit: bool


class Manifest(TypedDict):
    """What was submitted. It holds no secret."""

    version: int
    app_id: str
    scheduler: str
    name: str
    created: float
    labels: dict[str, str]
    replicas: list[ReplicaRecord]
    checkpoint_dir: str | None
    #: The job starts in the first of these folders that exists. Release 0.1.0 stored neither this nor the next.
    starts_in: list[str]
    #: As in the plan.
    outputs: dict[str, str]
    #: The shared files and folders that the job uses, which must stay while it does.
    uses: list[str]
    #: How many items the job runs, if it has any. The manifests of release 0.1.0 lack it.
    items: int | None
    array: ArrayManifest | None
    #: Where TensorBoard files may be, and whether other jobs may write there too. Release 0.1.0 stored none.
    metrics_dirs: dict[str, bool]


class _SweepRecord(TypedDict, total=False):
    progress: Progress
    #: Those that did not succeed, once the job has ended.
    items: list[UnfinishedItem] | None
    #: For an array's element that succeeded in an earlier job, that job's app id.
    ran_in: str


class Record(_SweepRecord):
    """How the job is doing. Only the leader writes it."""

    version: int
    scheduler_id: str
    #: The leader's host.
    host: str
    ended: bool
    error: Failure | None
    has_result: bool
    result: Any
    replicas: list[ReplicaRecord]
    restarts: int
    events: list[Event]
    #: One for each time that the job started. The records of release 0.1.0 lack it.
    usage: list[RunUsage]
    #: Whether the job changed its checkpoint folder. It is None if the folder is unused, or that is not known.
    made_progress: bool | None
    #: Why each host that failed did so, also if a spare took over. The records of release 0.1.0 lack this and the last.
    failed_hosts: dict[str, str]


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.manifest = f"{path}/manifest.json"
        self.plan = f"{path}/plan.json"
        self.record = f"{path}/{RECORD}"
        #: What the scheduler was sent, secrets masked.
        self.request = f"{path}/request.txt"
        #: Locked while someone submits the job.
        self.submitting = f"{path}/submit.lock"
        #: The id that the scheduler gave to the submitter.
        self.receipt = f"{path}/receipt"
        #: The id of the one job that may run the program. The first to write it wins.
        self.claim = f"{path}/claim"
        #: ``CANCELLED`` or ``REVOKED``. Once it exists, the program stops and never starts again.
        self.withdrawn = f"{path}/withdrawn"
        #: What the leader and the scheduler themselves print.
        self.scheduler_log = f"{path}/scheduler.log"
        self.items = f"{path}/{ITEMS}"
        #: An array has a job folder here for each element that has started, named by its index.
        self.elements = f"{path}/elements"
        #: The start of the names under which the files of inputs arrive.
        self.input_draft = f"{path}/arriving."

    def is_withdrawn(self) -> bool:
        """Return whether the key is withdrawn, also if this host has cached that it is not."""
        return os.path.basename(self.withdrawn) in uncached.names(self.path)

    def element_log(self, index: str) -> str:
        """Return the ``scheduler_log`` of an array's element. Slurm opens it before the element has a folder."""
        return f"{self.elements}/{index}.log"

    def requeue_marker(self, run: int) -> str:
        """Return the empty file with which the job's ``run``-th requeue tells the runs before it to stop."""
        return f"{self.path}/requeue.{run}"

    def stop_reason(self, run: int) -> str | None:
        """Return ``REQUEUED``, ``REVOKED`` or ``CANCELLED`` if this run must stop. It lists the folder once."""
        paths = [f"{self.path}/{name}" for name in uncached.names(self.path)]
        if self.requeue_marker(run + 1) in paths:
            return REQUEUED
        return (read(self.withdrawn) or CANCELLED) if self.withdrawn in paths else None

    def reserves(self) -> dict[str, bytes]:
        """Return the files that set room aside, so that the job can start, end and be cancelled on a full disk."""
        # Zeros would take no room on a disk that compresses.
        sizes = {self.withdrawn: 64, self.claim: 64, self.record: OUTCOME_ROOM}
        return {reserve_of(path): os.urandom(size) for path, size in sizes.items()}

    def replica(self, name: str) -> str:
        """Return the folder of the replica ``role/0``."""
        return f"{self.path}/replicas/{_file_name(name)}"

    def stream(self, replica: str, stream: str) -> str:
        return f"{self.items}/{stream}" if replica == ITEMS else f"{self.replica(replica)}/{STREAMS[stream]}"


@functools.lru_cache(maxsize=1024)
def _file_name(replica: str) -> str:
    role, _, number = replica.rpartition("/")
    safe = re.sub(rb"[^\w-]", lambda match: b"%%%02X" % match[0][0], role.encode())
    return f"{safe.decode()}.{int(number)}"


def replica_name(role: str, replica: int) -> str:
    return f"{role}/{replica}"


def failure(
    kind: str,
    message: str,
    *,
    host: str | None = None,
    exit_code: int | None = None,
    traceback: str | None = None,
    memory: str | None = "host",
    hint: str | None = None,
) -> Failure:
    return Failure(
        kind=kind,
        message=message,
        role=None,
        replica=None,
        host=host,
        exit_code=exit_code,
        traceback=traceback,
        memory=memory if kind == "out_of_memory" else None,
        hint=hint,
    )


def decode(data: str | bytes) -> Any:
    """Read a manifest, a plan or a record, or raise ``ValueError``."""
    document = json.loads(data)
    version = document.get("version") if isinstance(document, dict) else None
    if version != VERSION:
        raise ValueError(f"its format is version {version}, and this release reads {VERSION}; upgrade the provider")
    return document


def read_plan(folder: JobFolder) -> Plan:
    """Read the plan on a node, whose disk may take some seconds to be mounted."""
    for _ in range(60):
        submitted = uncached.exists(folder.manifest)  # The manifest is written after the plan.
        text = read(folder.plan)
        if text:
            return cast(Plan, decode(text))
        if submitted and text is None:
            raise SystemExit("This job has ended and its plan is deleted, so it cannot run again; clear its task")
        time.sleep(0.5)
    raise SystemExit(f'{folder.plan} is not there; cfg["job_root"] must be on a disk that all nodes share')
