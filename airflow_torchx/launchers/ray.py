"""A private Ray cluster inside the allocation."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path

from torchx.specs import Role, macros

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.base import Launcher, Site, wrap_command
from airflow_torchx.launchers.settings import port, templated
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.appdef import is_shell_name
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import RESTART_POLICY, JobSpec, running_replicas
from airflow_torchx.runtime.macros import FILES, escape
from airflow_torchx.runtime.replica import launch

log = logging.getLogger(__name__)

#: Our options, and their names for ``ray start``.
_PORTS = {
    "gcs_server_port": "port",
    "dashboard_port": "dashboard-port",
    "object_manager_port": "object-manager-port",
    "node_manager_port": "node-manager-port",
    "dashboard_agent_port": "dashboard-agent-listen-port",
    "dashboard_agent_grpc_port": "dashboard-agent-grpc-port",
    "metrics_port": "metrics-export-port",
}
_SMALLEST_OBJECT_STORE = 80 << 20


@templated
@dataclass
class SlurmRay(Launcher):
    """Make a private Ray cluster of the replicas, and run the command once, on its head.

    On a Ray connection, the command runs once on that cluster instead. Each port is a free one by default.

    :param gcs_server_port: The port of the head's global control store.
    :param dashboard_port: The port of the head's dashboard, which listens on loopback only.
    :param object_manager_port: The port of each node's object manager.
    :param node_manager_port: The port of each node's raylet.
    :param dashboard_agent_port: The HTTP port of each node's dashboard agent.
    :param dashboard_agent_grpc_port: That agent's gRPC port.
    :param metrics_port: The port on which each node exports its metrics.
    :param display_nvidia_smi_output: Run ``nvidia-smi`` on each replica first.
    :param head_setup: Bash lines that run on the head, before Ray starts.
    :param env_vars: Variables for Ray and the command. They win over the task's ``env``.
    :param head_init_wait_time: The longest that the head may take to start, in seconds or as a timedelta.
    :param worker_init_wait_time: The longest that the workers may then take to join.
    """

    gcs_server_port: int | str | None = None
    dashboard_port: int | str | None = None
    object_manager_port: int | str | None = None
    node_manager_port: int | str | None = None
    dashboard_agent_port: int | str | None = None
    dashboard_agent_grpc_port: int | str | None = None
    metrics_port: int | str | None = None
    display_nvidia_smi_output: bool | str = False
    head_setup: str | None = None
    # Airflow shows a launcher's repr among the rendered fields.
    env_vars: Mapping[str, object] | None = field(default=None, repr=False)
    head_init_wait_time: float | str | timedelta = 600
    worker_init_wait_time: float | str | timedelta = 600

    def apply(self, job: JobSpec, cluster: Cluster, folder: Path | None) -> JobSpec:
        job = super().apply(job, cluster, folder)
        if cluster.scheduler == "ray":
            return job
        return replace(job, secret_env={"RAY_AUTH_TOKEN": secrets.token_hex(32), **job.secret_env})

    def launch(self, role: Role, site: Site) -> Role:
        role = replace(role, env={**role.env, **self._env()})
        role = self._as_driver(role, site) if site.scheduler == "ray" else self._as_cluster(role, site)
        if setup := self._read("head_setup", collection_parsers.lines):
            site.files["head_setup"] = f"[[ $TORCHX_REPLICA_ID == 0 ]] || return 0; {setup}"
            site.files["torchx_setup.sh"] = launch.read_resource("replica/setup.sh").decode()
            wrapper = [f"{FILES}/torchx_setup.sh", "SlurmRay.head_setup", f"{FILES}/head_setup", ""]
            role = replace(role, entrypoint="bash", args=[*wrapper, role.entrypoint, *role.args])
        return role

    def _as_cluster(self, role: Role, site: Site) -> Role:
        limits = [self._read(name, parsers.seconds) or 600 for name in ("head_init_wait_time", "worker_init_wait_time")]
        show_gpus = bool(self._read("display_nvidia_smi_output", parsers.boolean))
        own = [macros.replica_id, running_replicas(role), macros.rank0_env, *limits, show_gpus]
        options = [f"--{name}={value}" for name, value in {**self._ports(), **_resources(role)}.items()]
        wrapper = site.python("torchx_ray.py", "sitecustomize.py", "torchx_in_ray.py")
        return wrap_command([*wrapper, *map(str, own), *options], role)

    def _as_driver(self, role: Role, site: Site) -> Role:
        """Return one replica that holds no resources, since the command's tasks and actors request their own."""
        log.info("SlurmRay runs the command once on the connection's Ray cluster, and starts no cluster of its own")
        if self._ports():
            log.info("SlurmRay's ports are skipped: that cluster has its own")
        return replace(
            wrap_command(site.python("torchx_commands.py"), role),
            num_replicas=1,
            min_replicas=None,
            resource=replace(role.resource, cpu=0, gpu=0, memMB=-1),
            metadata={**role.metadata, RESTART_POLICY: "APPLICATION"},
        )

    def _env(self) -> dict[str, str]:
        """Read ``env_vars``. No error shows a value, which may be a secret."""
        option, env = "SlurmRay.env_vars", {}
        for name, value in parsers.parse(option, self.env_vars, collection_parsers.mapping, secret=True).items():
            if not is_shell_name(name):
                raise InvalidJob(f"{option} has {name.partition('=')[0]!r}; use letters, digits and _ in a name")
            env[name] = escape(parsers.parse(f"{option}[{name!r}]", value, collection_parsers.argument, secret=True))
        return env

    def _ports(self) -> dict[str, int]:
        given = {name: number for name in _PORTS if (number := self._read(name, port))}
        for name, number in given.items():
            if list(given.values()).count(number) > 1:
                raise InvalidJob(f"SlurmRay.{name}={number} is also another of its ports; give each its own")
        return {_PORTS[name]: number for name, number in given.items()}


def _resources(role: Role) -> dict[str, int]:
    """Return the replica's resources as options of ``ray start``, which would otherwise use the whole host."""
    size = role.resource
    resources = {"num-cpus": size.cpu} if size.cpu > 0 else {}
    if size.gpu >= 0:
        resources["num-gpus"] = size.gpu
    if size.memMB > 0:
        memory = size.memMB << 20
        resources["memory"] = memory * 7 // 10
        resources["object-store-memory"] = max(memory * 3 // 10, _SMALLEST_OBJECT_STORE)
    return resources
