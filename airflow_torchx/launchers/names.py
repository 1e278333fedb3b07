"""The ``launcher`` argument: an object, or the name of one."""

from __future__ import annotations

import difflib
from pathlib import Path

from airflow_torchx.core.cluster import Cluster
from airflow_torchx.core.job import JobSpec
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.base import Launcher
from airflow_torchx.launchers.ray import SlurmRay
from airflow_torchx.launchers.template import SlurmTemplate
from airflow_torchx.launchers.torchrun import FaultTolerance, Torchrun

_BY_NAME: dict[str, type[Launcher]] = {
    "torchrun": Torchrun,
    "ft": FaultTolerance,
    "slurm_template": SlurmTemplate,
    "slurm_ray": SlurmRay,
}


def apply(launcher: object, job: JobSpec, cluster: Cluster, folder: Path | None) -> JobSpec:
    """Return the job with its one role started by ``launcher``. ``folder`` is the DAG file's."""
    return job if launcher is None else _resolve(launcher).apply(job, cluster, folder)


def _resolve(launcher: object) -> Launcher:
    if isinstance(launcher, Launcher):
        return launcher
    if isinstance(launcher, type) and issubclass(launcher, Launcher):
        raise InvalidJob(f"launcher={launcher.__name__} is a class; write {launcher.__name__}()")
    name = str(launcher).strip().lower().replace("-", "_")
    if name in _BY_NAME:
        return _BY_NAME[name]()
    spellings = {spelling: known for known, kind in _BY_NAME.items() for spelling in (known, kind.__name__.lower())}
    close = difflib.get_close_matches(name, spellings, 1, 0.5)
    guess = f"did you mean {spellings[close[0]]!r}? Use" if close else "use"
    raise InvalidJob(f"launcher={launcher!r} is not a launcher; {guess} one of {', '.join(_BY_NAME)}, or an object")
