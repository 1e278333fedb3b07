"""A job's plan, which the worker writes and the cluster carries out. ``record.VERSION`` is its format's version."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from airflow_torchx.runtime.containers.command import Container


class FailureRule(TypedDict):
    """A user's rule. An exit that has the code and whose last lines have the pattern is a failure of this kind."""

    kind: str
    exit_code: int | None
    pattern: str | None
    hint: str | None


class RolePlan(TypedDict):
    name: str
    command: list[str]
    env: dict[str, str]
    #: The slots to fill, the replicas to run at a time, and the fewest with which the job goes on after losing hosts.
    seats: int
    replicas: int
    quorum: int
    cpus: int
    gpus: int
    memory_mb: int
    policy: str
    max_restarts: int
    #: It serves the other roles, and is stopped when they have ended.
    helper: bool
    container: Container | None


class WorkspacePlan(TypedDict):
    archive: str
    copy: str


class RequirementsPlan(TypedDict):
    #: The file to install, and the texts of that file and of those that it needs, by relative path.
    file: str
    files: dict[str, str]
    #: The workspace's archive, if the files name something in it.
    workspace: str | None
    #: Paths in the store: the environments of these requirements, uv's cache, uv, and the runtime.
    folder: str
    cache: str
    uv: str
    runtime: str
    #: The Python that the task names, and the one to use if the task neither names nor loads one.
    python: str | None
    leader_python: str
    #: Whether the build is left to the replicas.
    in_job: bool
    on_ray: bool


class SweepPlan(TypedDict):
    #: A line of JSON for each item. As one string, they cost next to nothing to those who need only the rest.
    items: str
    allow_failures: int


class Plan(TypedDict):
    """What the leader and the supervisors are to do. Only its owner may read it."""

    version: int
    app_id: str
    handle: str
    #: The secret with which a supervisor authenticates to the leader.
    token: str
    leader_port: int
    roles: list[RolePlan]
    each: SweepPlan | None
    secret_env: dict[str, str]
    secrets: list[str]
    setup: str | None
    node_check: str | None
    files: dict[str, str]
    workdir: str | None
    workspace: WorkspacePlan | None
    requirements: RequirementsPlan | None
    dag_folder: str | None
    #: Where the job starts when nothing else applies.
    private_dir: str
    checkpoint_dir: str
    #: The paths of ``${inputs.NAME}`` and ``${outputs.NAME}``. That of a folder to create ends with a slash.
    inputs: dict[str, str]
    outputs: dict[str, str]
    metrics_dir: str | None
    prepend_cwd: bool
    #: The hosts share no disk, so supervisors send their output to the leader, who writes it.
    relay: bool
    grace: float
    time_limit: float | None
    checkpoint_signal: str | None
    checkpoint_lead: float | None
    stall_timeout: float | None
    idle_gpu_timeout: float | None
    failure_rules: list[FailureRule]
    #: For the scheduler's own ``Allocation``.
    scheduler: dict[str, Any]


def slot_roles(plan: Plan) -> list[RolePlan]:
    """Return the role of each slot, in order."""
    return [role for role in plan["roles"] for _ in range(role["seats"])]


def role_to_build_for(plan: Plan) -> RolePlan | None:
    """Return the role whose environment is built before the job starts. One in a container builds its own."""
    ahead = plan["requirements"] and not plan["requirements"]["in_job"]
    return next((role for role in plan["roles"] if ahead and not role["container"]), None)
