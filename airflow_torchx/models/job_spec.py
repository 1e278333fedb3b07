"""The description of a job that every scheduler takes."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torchx.specs import AppDef, Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.array import Array
from airflow_torchx.models.recovery import Recovery
from airflow_torchx.models.requirements import Requirements
from airflow_torchx.models.staging import Input, Output
from airflow_torchx.models.workspace import Snapshot
from airflow_torchx.runtime.plan import FailureRule

#: The key of ``Role.metadata`` that overrides ``retry_policy``, whose members differ between TorchX's releases.
RESTART_POLICY = "airflow_torchx.restart_policy"


class NoItems(InvalidJob):
    """``each`` is empty. There is no job to submit, and a task has nothing left to do."""


@dataclass(frozen=True)
class Sweep:
    """The items for which a job's one role runs its command."""

    #: Each as one line of JSON.
    items: tuple[str, ...] = field(repr=False)
    allow_failures: int = 0


class MoreMemory(NamedTuple):
    """How a job's memory differs from what its task asks for, after an earlier job ran out."""

    factor: float = 1.0
    #: For a task that asks for none, the scheduler's option for the amount that the site gave it.
    default: str | None = None

    def times(self, amount: float) -> int:
        return math.ceil(amount * self.factor)


@dataclass(frozen=True)
class JobSpec:
    """TorchX's ``AppDef``, and the settings of a job that it has no field for."""

    #: Args and env follow TorchX's rule that ``$$`` means ``$`` (``runtime.macros``). A size of -1 is left to the site.
    app: AppDef = field(repr=False)
    #: Variables for every role, taken literally and redacted from the logs.
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: Further values to redact: those in the args and env that Airflow masks.
    secrets: tuple[str, ...] = field(default=(), repr=False)
    each: Sweep | None = None
    workspace: Snapshot | None = None
    requirements: Requirements | None = None
    workdir: str | None = None
    #: Where the job starts if it has neither of the above, and the node can see it.
    dag_folder: str | None = None
    checkpoint_dir: str | None = None
    inputs: Mapping[str, Input] = field(default_factory=dict, repr=False)
    outputs: Mapping[str, Output] = field(default_factory=dict)
    #: Where the job writes TensorBoard files, if not in its checkpoint or working folder.
    metrics_dir: str | None = None
    #: The roles that serve the others, and are stopped when those have ended.
    helper_roles: tuple[str, ...] = ()
    #: Text files by name, which each replica finds, runnable, in the folder ``runtime.macros.FILES``.
    files: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: For an existing batch script, its options for the scheduler. They size the allocation, and its role runs once.
    directives: tuple[str, ...] | None = None
    #: For such a script, the array that it asks for. The ``directives`` leave it out.
    array: Array | None = None
    recovery: Recovery | None = None
    #: The task's, then the connection's.
    failure_rules: tuple[FailureRule, ...] = ()
    #: Jobs of one lineage share their checkpoint folder and their copy of the workspace. By default, the key.
    lineage: str | None = None
    #: Hosts to keep off where the job still fits without them, the most suspect first.
    avoid_hosts: tuple[str, ...] = ()
    #: Hosts that failed any task of the connection, in that order too. Only a small share of a cluster is kept off.
    quarantined_hosts: tuple[str, ...] = ()
    #: The roles' sizes include it. It is for the backend to apply to a script's directives and to ``cfg``.
    more_memory: MoreMemory = field(default_factory=MoreMemory)
    #: Who asked: ``dag_id``, ``task_id``, ``run_id``, ``map_index`` and ``try_number``.
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def comment(self) -> str | None:
        """Tells the site's accounting which task the job is of. None if no task submits it."""
        labels = {name: self.labels.get(name) for name in ("dag_id", "task_id", "run_id", "map_index")}
        if labels["map_index"] == "-1":
            del labels["map_index"]
        # sacct separates its columns with |, and a site's scripts may not expect quotes or spaces in a name.
        pairs = [name + "=" + re.sub(r"[^\w.:+~@/-]", "_", value) for name, value in labels.items() if value]
        return " ".join(["airflow", *pairs]) if pairs else None

    @property
    def asks_for_memory(self) -> bool:
        return any(role.resource.memMB > 0 for role in self.app.roles)

    @property
    def all_secrets(self) -> list[str]:
        return sorted({*self.secrets, *self.secret_env.values()} - {""}, key=lambda secret: (-len(secret), secret))


def restart_policy(role: Role) -> str:
    return str(role.metadata.get(RESTART_POLICY, role.retry_policy.value))


def spares(role: Role) -> int:
    """Return how many of the role's replicas the job can do without."""
    return max(int(role.num_replicas - (role.min_replicas or role.num_replicas)), 0)


def running_replicas(role: Role) -> int:
    """Return how many of the role's replicas run at a time. The rest are spares."""
    quorum = role.min_replicas if restart_policy(role) == "HOT_SPARE" else None
    return int(quorum or role.num_replicas)
