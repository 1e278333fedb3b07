"""``script``: an existing sbatch or bsub script, run once under the supervisor."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from airflow_torchx.backends.lsf import directives as lsf
from airflow_torchx.backends.slurm import directives as slurm
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.base import Site
from airflow_torchx.launchers.shell import DIRECTIVE, inline_script, read_script, runnable
from airflow_torchx.models import typed
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.runtime.macros import FILES, escape

_PARSERS = {"slurm": slurm.parse, "lsf": lsf.parse}
_WRITTEN_FOR = {slurm.PREFIX: "slurm", lsf.PREFIX: "lsf"}


def script_job(script: object, args: Sequence[str], job: JobSpec, cluster: Cluster, folder: Path | None) -> JobSpec:
    """Make ``job``'s one replica run the script, which is a path, or the text itself if it has a line break."""
    name, text = _load(script, folder)
    if re.fullmatch(r"(#!.*)?", text.strip()):
        raise InvalidJob(f"script={name!r} is empty; write the commands to run in it")
    _check_scheduler(name, text, cluster.scheduler)
    header = _PARSERS[cluster.scheduler](text, name, cluster.options)
    if job.workdir:
        header.chdir = None
    for_node = json.dumps({**asdict(header), "options": None, "env": None}, default=sorted)
    site = Site(cluster.scheduler, folder, {**job.files, "script": runnable(text), "header.json": for_node})
    _, starter = site.python("torchx_script.py")
    (role,) = job.app.roles
    role = replace(
        role,
        entrypoint=escape(cluster.options.python or "python3"),
        args=["-ES", starter, f"{FILES}/header.json", "--", f"{FILES}/script", *args],
        env={**{name: escape(value) for name, value in header.env.items()}, **role.env},
    )
    return replace(job, app=replace(job.app, roles=[role]), files=site.files, directives=tuple(header.options))


def _load(script: object, folder: Path | None) -> tuple[str, str]:
    given = typed.parse("script", script, typed.text)
    if "\n" in given or given.startswith("#!"):
        return "script", inline_script(str(script)).lstrip()
    return Path(given).name, read_script("script", given, folder)


def _check_scheduler(name: str, text: str, scheduler: str) -> None:
    meant = sorted({_WRITTEN_FOR[prefix] for prefix in DIRECTIVE.findall(text)}) or sorted(_PARSERS)
    if scheduler not in meant:
        raise InvalidJob(
            f"script={name!r} is a batch script for {' or '.join(meant)}, and the scheduler is {scheduler}; "
            "use a connection to such a cluster, or make the script the entrypoint"
        )
