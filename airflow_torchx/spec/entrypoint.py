"""Builds the one role of a task that gives ``entrypoint`` and ``args``."""

from __future__ import annotations

import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchx.specs import Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.shell import DIRECTIVE
from airflow_torchx.models import limits
from airflow_torchx.models.paths import on_worker
from airflow_torchx.runtime import macros
from airflow_torchx.spec import roles
from airflow_torchx.spec.params import JobParams

log = logging.getLogger(__name__)


def entrypoint_role(params: JobParams, source: Path | None) -> Role:
    """Return the role ``worker`` for validated params. ``source`` is the worker's folder that holds the job's code."""
    program, args = params.entrypoint or "", params.args or []
    if not os.path.isfile(on_worker(program, source)):
        _check_is_program(program)
    for word in args[:2] if Path(program).name in ("bash", "sh", "zsh") else [program]:
        _warn_of_directives(word, source)
    sizes = {name: getattr(params, name) for name in roles.SIZES if params.has(name)}
    return Role(
        name="worker",
        image=params.image or "",
        entrypoint=macros.escape(program),
        args=[macros.escape(arg) for arg in args],
        num_replicas=params.num_replicas or 1,
        min_replicas=params.min_replicas,
        resource=replace(params.resource or roles.unset_resource(), **sizes),
        mounts=params.mounts or [],
    )


def _check_is_program(program: str) -> None:
    if DIRECTIVE.search(program):
        raise InvalidJob("entrypoint holds a batch script; save it in a file, and pass that as script")
    if re.match(r"[^/\s]+\s|.*\s-", program):  # A folder on the cluster may well have a space in its name.
        raise InvalidJob(
            f"entrypoint={program.split()[0] + ' ...'!r} is a command line, and no shell reads it; give the program "
            'alone and the rest as args, or write entrypoint="bash", args=["-c", ...]'
        )


def _warn_of_directives(word: str, source: Path | None) -> None:
    """Warn if a word of the command, or the worker's file of that name, has ``#SBATCH`` or ``#BSUB`` lines."""
    text = word
    with suppress(OSError, ValueError):
        if (file := on_worker(word, source)).is_file():
            with file.open(errors="replace") as script:
                text = script.read(64 * limits.KIB)
    if found := DIRECTIVE.search(text):
        log.warning("The entrypoint's %s lines have no effect; pass it as script= to have them honoured", found[1])
