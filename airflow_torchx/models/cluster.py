"""The cluster that a job goes to: its scheduler, how to reach it, and its defaults."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from typing import Any

from airflow_torchx.models.options import Options
from airflow_torchx.runtime.plan import FailureRule

DEFAULT_JOB_ROOT = "~/.airflow-torchx"


@dataclass(frozen=True)
class Endpoint:
    """The address and credentials of a connection."""

    host: str | None = None
    port: int | None = None
    login: str | None = None
    schema: str | None = None
    password: str | None = field(default=None, repr=False)
    #: The connection's extras other than those that describe the cluster, such as ``scheduler`` and ``cfg``.
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def remote_host(self) -> str | None:
        """The other host, for messages, or None if the scheduler's commands run on the worker."""
        return self.host or ("the host of ssh_command" if self.extra.get("ssh_command") else None)


@dataclass(frozen=True)
class Cluster:
    """A scheduler, with all that the connection, the task and ``.torchxconfig`` say about it."""

    scheduler: str
    #: The task's ``cfg`` over the connection's over ``.torchxconfig``, as that scheduler's subclass of ``Options``.
    options: Options
    endpoint: Endpoint = Endpoint()
    #: The connection's own ``job_root``. A job kept elsewhere is linked here, so its handle is enough to find it.
    index_root: str = DEFAULT_JOB_ROOT
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: ``cpu``, ``gpu`` and ``memMB``, where the connection gives them.
    default_resource: Mapping[str, int] = field(default_factory=dict)
    #: ``cpu_hour`` and ``gpu_hour``, where the connection gives them.
    prices: Mapping[str, float] = field(default_factory=dict)
    failure_rules: tuple[FailureRule, ...] = ()
    #: True if the scheduler is ``local`` only because no connection was found and nothing names a scheduler.
    is_implicitly_local: bool = False
    #: Reads the connection again, for credentials that expire. It is None if there is no connection.
    reread: Callable[[], Endpoint] | None = field(default=None, repr=False, compare=False)

    @property
    def job_root(self) -> str:
        return self.options.job_root or self.index_root

    @property
    def storage(self) -> str:
        """A hash that is equal for clusters that are known to share their checkpoint folders."""
        where = self.endpoint
        address = [where.host, where.port, where.login, where.extra.get("ssh_command")]
        parts = [self.scheduler, address, self.options.lookup_cfg().get("dashboard_address"), self.job_root]
        return sha256(json.dumps(parts, default=str).encode()).hexdigest()[:12]

    @property
    def identity(self) -> str:
        """A hash that is equal for clusters whose jobs can be polled together."""
        parts = [self.scheduler, asdict(self.endpoint), self.index_root, self.options.lookup_cfg(), self.prices]
        return sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
