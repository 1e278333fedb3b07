"""The one role of a task that gives ``entrypoint`` and ``args``."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from torchx.specs import Resource, Role

from airflow_torchx.core import structured, typed
from airflow_torchx.definition import roles
from airflow_torchx.definition.mounts import mounts
from airflow_torchx.definition.params import JobParams, on_worker
from airflow_torchx.definition.script import warn_of_directives_in
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.node import macros


def entrypoint_role(params: JobParams, source: Path | None) -> Role:
    """Return the role ``worker``. ``source`` is the folder on this machine that holds the job's code."""
    program, args = _program(params.entrypoint, source), roles.arguments("args", params.args)
    warn_of_directives_in(program, args, [source])
    return Role(
        name="worker",
        image=params.read("image", typed.text) or "",
        entrypoint=macros.escape(program),
        args=[macros.escape(arg) for arg in args],
        num_replicas=params.read("num_replicas", typed.positive) or 1,
        min_replicas=params.read("min_replicas", typed.positive),
        resource=_resource(params),
        mounts=params.read("mounts", mounts) or [],
    )


def _program(value: object, source: Path | None) -> str:
    if structured.sequence(value) is not None:
        raise InvalidJob("entrypoint is a list; give its first item as entrypoint, and the rest as args")
    program = typed.parse("entrypoint", value, typed.text)
    if os.path.isfile(on_worker(program, source)):
        return program
    if re.search(r"^#(SBATCH|BSUB)", program, re.MULTILINE):
        raise InvalidJob("entrypoint holds a batch script; save it in a file, and pass that as script")
    if re.match(r"[^/\s]+\s|.*\s-", program):  # A folder on the cluster may well have a space in its name.
        raise InvalidJob(
            f"entrypoint={program.split()[0] + ' ...'!r} is a command line, and no shell reads it; give the program "
            'alone and the rest as args, or write entrypoint="bash", args=["-c", ...]'
        )
    return program


def _resource(params: JobParams) -> Resource:
    """Lay the sizes over the named resource, but not those of ``default_args`` over the task's own."""
    names = [name for name in roles.SIZES if params.insists_on(name) or not params.insists_on("resource")]
    sizes = {name: params.read(name, roles.SIZES[name]) for name in names if params.has(name)}
    return replace(roles.resource("resource", params.resource), **sizes)
