"""The one role of a task that gives ``entrypoint`` and ``args``."""

from __future__ import annotations

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from torchx.specs import Resource, Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.shell import DIRECTIVE
from airflow_torchx.models import limits, structured, typed
from airflow_torchx.models.paths import on_worker
from airflow_torchx.runtime import macros
from airflow_torchx.spec import roles
from airflow_torchx.spec.mounts import mounts
from airflow_torchx.spec.params import JobParams

log = logging.getLogger(__name__)


def entrypoint_role(params: JobParams, source: Path | None) -> Role:
    """Return the role ``worker``. ``source`` is the folder on this machine that holds the job's code."""
    program, args = _program(params.entrypoint, source), roles.arguments("args", params.args)
    for word in args[:2] if Path(program).name in ("bash", "sh", "zsh") else [program]:
        _warn_of_directives(word, source)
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
    if DIRECTIVE.search(program):
        raise InvalidJob("entrypoint holds a batch script; save it in a file, and pass that as script")
    if re.match(r"[^/\s]+\s|.*\s-", program):  # A folder on the cluster may well have a space in its name.
        raise InvalidJob(
            f"entrypoint={program.split()[0] + ' ...'!r} is a command line, and no shell reads it; give the program "
            'alone and the rest as args, or write entrypoint="bash", args=["-c", ...]'
        )
    return program


def _warn_of_directives(word: str, source: Path | None) -> None:
    """Look at a word of the command, and at the file of that name if this machine has one."""
    text = word
    with suppress(OSError, ValueError):
        if (file := on_worker(word, source)).is_file():
            with file.open(errors="replace") as script:
                text = script.read(64 * limits.KIB)
    if found := DIRECTIVE.search(text):
        log.warning("The entrypoint's %s lines have no effect; pass it as script= to have them honoured", found[1])


def _resource(params: JobParams) -> Resource:
    """Lay the sizes over the named resource, but not those of ``default_args`` over the task's own."""
    names = [name for name in roles.SIZES if params.insists_on(name) or not params.insists_on("resource")]
    sizes = {name: params.read(name, roles.SIZES[name]) for name in names if params.has(name)}
    return roles.resized(roles.resource("resource", params.resource), sizes)
