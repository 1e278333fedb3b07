"""A job's folder: the name and the format of every file in it."""

from __future__ import annotations

import functools
import json
import os
import re
import time
from typing import TYPE_CHECKING, Any, TypedDict, cast

if TYPE_CHECKING:
    from airflow_torchx.node.container_command import Container

#: The format of the manifest, the plan and the record. Jobs outlive upgrades: readers must open every released version.
VERSION = 1

#: Why a key was withdrawn: someone stopped the job, or it had ended and must not come back.
CANCELLED, REVOKED = "cancelled", "revoked"

RECORD = "status.json"
LOGS = ("combined", "stdout", "stderr")
STREAMS = {**{name: f"{name}.log" for name in LOGS}, "metrics": "metrics.jsonl"}


class Failure(TypedDict):
    kind: str
    message: str
    role: str | None
    replica: int | None
    host: str | None
    exit_code: int | None
    traceback: str | None


class ReplicaRecord(TypedDict):
    role: str
    replica: int
    host: str | None
    state: str
    exit_code: int | None


class Event(TypedDict):
    time: float
    text: str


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
    #: The shared files and folders that the job uses, which must stay while it does.
    uses: list[str]


class RolePlan(TypedDict):
    name: str
    command: list[str]
    env: dict[str, str]
    #: Supervisors to start, replicas to run at a time, and the fewest with which the job goes on after losing hosts.
    seats: int
    replicas: int
    quorum: int
    gpus: int
    policy: str
    max_restarts: int
    container: Container | None


class WorkspacePlan(TypedDict):
    archive: str
    copy: str


class Plan(TypedDict):
    """What the leader and the supervisors are to do. Only its owner may read it."""

    version: int
    app_id: str
    handle: str
    #: What a supervisor shows to the leader.
    token: str
    leader_port: int
    roles: list[RolePlan]
    secret_env: dict[str, str]
    secrets: list[str]
    setup: str | None
    files: dict[str, str]
    workdir: str | None
    workspace: WorkspacePlan | None
    dag_folder: str | None
    #: Where the job starts when nothing else applies.
    private_dir: str
    checkpoint_dir: str
    prepend_cwd: bool
    #: The hosts share no disk, so supervisors send their output to the leader, who writes it.
    relay: bool
    grace: float
    time_limit: float | None
    checkpoint_signal: str | None
    checkpoint_lead: float | None
    stall_timeout: float | None
    #: For the scheduler's own ``on_node`` module.
    scheduler: dict[str, Any]


class Record(TypedDict):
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

    def replica(self, name: str) -> str:
        """Return the folder of the replica ``role/0``."""
        return f"{self.path}/replicas/{_file_name(name)}"

    def stream(self, replica: str, stream: str) -> str:
        return f"{self.replica(replica)}/{STREAMS[stream]}"


@functools.lru_cache(maxsize=1024)
def _file_name(replica: str) -> str:
    role, _, number = replica.rpartition("/")
    safe = re.sub(rb"[^\w-]", lambda match: b"%%%02X" % match[0][0], role.encode())
    return f"{safe.decode()}.{int(number)}"


def seat_roles(plan: Plan) -> list[RolePlan]:
    """Return the role of each seat, in the seats' order."""
    return [role for role in plan["roles"] for _ in range(role["seats"])]


def replica_name(role: str, replica: int) -> str:
    return f"{role}/{replica}"


def failure(
    kind: str, message: str, *, host: str | None = None, exit_code: int | None = None, traceback: str | None = None
) -> Failure:
    return Failure(
        kind=kind, message=message, role=None, replica=None, host=host, exit_code=exit_code, traceback=traceback
    )


def decode(data: str | bytes) -> Any:
    """Read a manifest, a plan or a record, or raise ``ValueError``."""
    document = json.loads(data)
    version = document.get("version") if isinstance(document, dict) else None
    if version != VERSION:
        raise ValueError(f"its format is version {version}, and this release reads {VERSION}; upgrade the provider")
    return document


def read(path: str) -> str | None:
    """Return a small file's text, or None if it is absent. Any other fault is raised: it does not mean absence."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode()
    except FileNotFoundError:
        return None


def write(path: str, data: bytes, *, replace: bool = True) -> None:
    """Write a private file whole or not at all. Without ``replace``, the first writer wins, also on NFS."""
    draft = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        (os.replace if replace else os.link)(draft, path)
    except FileExistsError:
        pass
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)


def read_plan(folder: JobFolder) -> Plan:
    """Read the plan on a node, where NFS may hide it for some seconds."""
    for _ in range(60):
        text = read(folder.plan)
        if text is not None:
            return cast(Plan, decode(text))
        time.sleep(0.5)
    raise SystemExit(f'{folder.plan} is not there; cfg["job_root"] must be on a disk that all nodes share')
