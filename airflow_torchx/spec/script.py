"""Builds the job for ``script``: an existing sbatch or bsub script, which runs once under the supervisor."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

from torchx.specs import Role

from airflow_torchx.backends.lsf import directives as lsf
from airflow_torchx.backends.slurm import directives as slurm
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.base import Site
from airflow_torchx.launchers.shell import DIRECTIVE, inline_script, read_script, runnable
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.validation import Text, validate
from airflow_torchx.runtime.macros import FILES, escape
from airflow_torchx.spec import implicit_local, roles
from airflow_torchx.spec.params import JobParams

_PARSERS = {"slurm": slurm.parse, "lsf": lsf.parse}
_WRITTEN_FOR = {slurm.PREFIX: "slurm", lsf.PREFIX: "lsf"}


def with_script(spec: JobSpec, params: JobParams, cluster: Cluster, folder: Path | None) -> JobSpec:
    """Return the spec with the script's directives, and with one replica that runs the script."""
    if cluster.is_implicitly_local:
        raise implicit_local.needs_a_cluster("script is a batch script")
    name, text = _load(params.script, folder)
    if re.fullmatch(r"(#!.*)?", text.strip()):
        raise InvalidJob(f"script={name!r} is empty; write the commands to run in it")
    meant = sorted({_WRITTEN_FOR[prefix] for prefix in DIRECTIVE.findall(text)}) or sorted(_PARSERS)
    if cluster.scheduler not in meant:
        raise InvalidJob(
            f"script={name!r} is a batch script for {' or '.join(meant)}, and the scheduler is {cluster.scheduler}; "
            "use a connection to such a cluster, or make the script the entrypoint"
        )
    header = _PARSERS[cluster.scheduler](text, name, cluster.options)
    if spec.workdir:
        header.chdir = None
    for_node = json.dumps({**asdict(header), "options": None, "env": None, "array": None}, default=sorted)
    site = Site(cluster.scheduler, folder, {**spec.files, "script": runnable(text), "header.json": for_node})
    _, starter = site.python("torchx_script.py")
    role = Role(
        name="worker",
        image="",
        entrypoint=escape(cluster.options.python or "python3"),
        args=["-ES", starter, f"{FILES}/header.json", "--", f"{FILES}/script", *map(escape, params.args or [])],
        env={name: escape(value) for name, value in header.env.items()},
        resource=roles.unset_resource(),
    )
    array = header.array and replace(header.array, allow_failures=params.allow_failures or 0)
    app = replace(spec.app, roles=[role])
    return replace(spec, app=app, files=site.files, directives=tuple(header.options), array=array)


def _load(script: object, folder: Path | None) -> tuple[str, str]:
    """Return the name and the text of a script, which is given as a path, or as text that has a line break."""
    given = validate(Text, script, "script")
    if "\n" in given or given.startswith("#!"):
        return "script", inline_script(str(script)).lstrip()
    return Path(given).name, read_script("script", given, folder)
