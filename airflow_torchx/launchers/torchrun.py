"""torchrun, and NVIDIA's fault-tolerant variant of it."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import ClassVar

from torchx.specs import Role, macros

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.base import Launcher, Site, wrap_command
from airflow_torchx.launchers.settings import port, templated
from airflow_torchx.models import parsers
from airflow_torchx.models.job_spec import running_replicas
from airflow_torchx.runtime.macros import escape


@templated
@dataclass
class Torchrun(Launcher):
    """Start the entrypoint, which is a script, a module or a program, under ``torchrun`` on every replica.

    :param nproc_per_node: Ranks for each replica, or ``"gpu"``, ``"cpu"`` or ``"auto"``. By default its GPUs, else 1.
    :param rdzv_backend: By default ``"static"``, which keeps rank 0 on replica 0; with ``min_replicas``, ``"c10d"``.
    :param rdzv_port: The port on replica 0 where the ranks meet. By default a free one.
    :param rdzv_id: The rendezvous's name. By default the job's id.
    """

    _program: ClassVar[str] = "torchrun"

    nproc_per_node: int | str | None = None
    rdzv_backend: str | None = None
    rdzv_port: int | str | None = None
    rdzv_id: int | str | None = None

    def launch(self, role: Role, site: Site) -> Role:
        options = [f"--{name}={value}" for name, value in self._options(role).items() if value is not None]
        wrapper = site.python("torchx_torchrun.py", "sitecustomize.py", "torchx_in_rank.py")
        rendezvous = [macros.replica_id, macros.rank0_env, str(self._read("rdzv_port", port) or 0)]
        return wrap_command([*wrapper, *rendezvous, self._program, *options], role)

    def _options(self, role: Role) -> dict[str, object]:
        most = running_replicas(role)
        fewest = role.min_replicas or most
        backend = self._backend(elastic=fewest < most)
        return {
            "nnodes": most if fewest == most else f"{fewest}:{most}",
            "nproc_per_node": self._read("nproc_per_node", _processes) or max(role.resource.gpu, 1),
            "rdzv_backend": escape(backend),
            "rdzv_id": escape(self._read("rdzv_id", parsers.text) or macros.app_id),
            "node_rank": macros.replica_id if backend == "static" else None,
            # To the survivors, a lost host looks like a failure of their own ranks.
            "max_restarts": most - fewest,
        }

    def _backend(self, *, elastic: bool) -> str:
        backend = self._read("rdzv_backend", parsers.text) or ("c10d" if elastic else "static")
        if elastic and backend == "static":
            raise InvalidJob(f"{type(self).__name__}.rdzv_backend='static' cannot honour min_replicas; use 'c10d'")
        return backend


@templated
@dataclass
class FaultTolerance(Torchrun):
    """Like ``Torchrun``, with ``ft_launcher`` of nvidia-resiliency-ext, which restarts ranks whose heartbeats stop.

    Paths are on the cluster, and durations are seconds or timedeltas. What is left out keeps ft_launcher's default.

    :param cfg_path: A YAML file with a ``fault_tolerance`` section. The options here win over it.
    :param finished_flag_file: Given to the ranks as ``FAULT_TOL_FINISHED_FLAG_FILE``, for them to create when done.
    :param job_results_file: Gets a line for each run: the job's id, and ``S``, ``F`` or, if it was cut short, ``X``.
    :param workload_check_interval: The time between checks of the heartbeats.
    :param initial_rank_heartbeat_timeout: The longest wait for a rank's first heartbeat.
    :param rank_heartbeat_timeout: The longest wait for each later one.
    :param rank_termination_signal: What a hung rank is sent.
    :param log_level: The rank monitors' level, such as ``"DEBUG"``.
    :param max_restarts: How often ft_launcher restarts the ranks before the replica fails.
    """

    _program: ClassVar[str] = "ft_launcher"

    cfg_path: str | None = None
    finished_flag_file: str | None = None
    job_results_file: str | None = None
    workload_check_interval: float | str | timedelta | None = None
    initial_rank_heartbeat_timeout: float | str | timedelta | None = None
    rank_heartbeat_timeout: float | str | timedelta | None = None
    rank_termination_signal: str | int | None = None
    log_level: str | None = None
    max_restarts: int | str | None = None

    def launch(self, role: Role, site: Site) -> Role:
        paths = {
            "FAULT_TOL_CFG_PATH": self._read("cfg_path", _path),
            "FAULT_TOL_FINISHED_FLAG_FILE": self._read("finished_flag_file", _path),
        }
        env = {name: path for name, path in paths.items() if path}
        role = super().launch(replace(role, env={**role.env, **env}), site)
        if results := self._read("job_results_file", _path):
            role = wrap_command([*site.shell("torchx_results.sh"), results, macros.replica_id, macros.app_id], role)
        return role

    def _options(self, role: Role) -> dict[str, object]:
        ours = {
            "ft-cfg-path": self._read("cfg_path", _path),
            "ft-workload-check-interval": self._read("workload_check_interval", parsers.seconds),
            "ft-initial-rank-heartbeat-timeout": self._read("initial_rank_heartbeat_timeout", parsers.seconds),
            "ft-rank-heartbeat-timeout": self._read("rank_heartbeat_timeout", parsers.seconds),
            "ft-rank-termination-signal": self._read("rank_termination_signal", parsers.signal_name),
            "ft-log-level": self._read("log_level", parsers.choice("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")),
        }
        if not any(ours.values()):  # It refuses to start with no setting at all.
            ours["ft-log-level"] = "INFO"
        restarts = self._read("max_restarts", parsers.count)
        return {**super()._options(role), **ours, **({} if restarts is None else {"max_restarts": restarts})}

    def _backend(self, *, elastic: bool) -> str:
        return self._read("rdzv_backend", parsers.choice("c10d")) or "c10d"


def _path(value: object) -> str:
    path = parsers.text(value)
    if path.startswith("~"):
        raise ValueError("starts with ~, which no shell expands here; write the whole path, or use ${checkpoint_dir}")
    return escape(path)


def _processes(value: object) -> str:
    given = str(value).strip().lower()
    if given not in ("auto", "cpu", "gpu", "xpu") and not (given.isdecimal() and int(given)):
        raise ValueError('is not a number of processes; write 1 or more, or "gpu", "cpu" or "auto"')
    return given
