"""Applying a task's ``launcher`` argument, which is a launcher or the name of one."""

from __future__ import annotations

from pathlib import Path

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.base import Launcher
from airflow_torchx.launchers.ray import SlurmRay
from airflow_torchx.launchers.template import SlurmTemplate
from airflow_torchx.launchers.torchrun import FaultTolerance, Torchrun
from airflow_torchx.models import typed
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec

_BY_NAME: dict[str, type[Launcher]] = {
    "torchrun": Torchrun,
    "ft": FaultTolerance,
    "slurm_template": SlurmTemplate,
    "slurm_ray": SlurmRay,
}


def apply(launcher: object, job: JobSpec, cluster: Cluster, folder: Path | None) -> JobSpec:
    """Return the job with its one role started by ``launcher``. ``folder`` is the DAG file's."""
    return job if typed.is_blank(launcher) else _resolve(launcher).apply(job, cluster, folder)


def _resolve(launcher: object) -> Launcher:
    if isinstance(launcher, Launcher):
        return launcher
    if isinstance(launcher, type) and issubclass(launcher, Launcher):
        raise InvalidJob(f"launcher={launcher.__name__} is a class; write {launcher.__name__}()")
    name = str(launcher).strip().lower().replace("-", "_")
    for known, kind in _BY_NAME.items():
        if name in (known, kind.__name__.lower()):
            return kind()
    raise InvalidJob(f"launcher={typed.shown(launcher)} is not a launcher; {typed.suggestion(name, _BY_NAME)}")
