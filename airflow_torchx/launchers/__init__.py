"""Start a command the way that its framework wants."""

from pathlib import Path

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.base import Launcher
from airflow_torchx.launchers.nsys import Nsys
from airflow_torchx.launchers.ray import SlurmRay
from airflow_torchx.launchers.template import SlurmTemplate
from airflow_torchx.launchers.torchrun import FaultTolerance, Torchrun
from airflow_torchx.models import parsers
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec

__all__ = ["FaultTolerance", "Launcher", "Nsys", "SlurmRay", "SlurmTemplate", "Torchrun"]

_BY_NAME: dict[str, type[Launcher]] = {
    "torchrun": Torchrun,
    "ft": FaultTolerance,
    "slurm_template": SlurmTemplate,
    "slurm_ray": SlurmRay,
}


def apply(launcher: object, job: JobSpec, cluster: Cluster, folder: Path | None) -> JobSpec:
    """Return the job with its one role started by a launcher, or by the one so named. ``folder`` is the DAG file's."""
    if parsers.is_blank(launcher):
        return job
    if isinstance(launcher, Launcher):
        return launcher.apply(job, cluster, folder)
    if isinstance(launcher, type) and issubclass(launcher, Launcher):
        raise InvalidJob(f"launcher={launcher.__name__} is a class; write {launcher.__name__}()")
    name = str(launcher).strip().lower().replace("-", "_")
    for known, kind in _BY_NAME.items():
        if name in (known, kind.__name__.lower()):
            return kind().apply(job, cluster, folder)
    raise InvalidJob(f"launcher={parsers.shown(launcher)} is not a launcher; {parsers.suggestion(name, _BY_NAME)}")
