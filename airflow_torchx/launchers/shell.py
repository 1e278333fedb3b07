"""Reading users' shell scripts."""

import re
import textwrap
from pathlib import Path

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.paths import on_worker

#: Slurm's own default limit for a batch script.
MAX_BYTES = 4 << 20
DIRECTIVE = re.compile(r"^[ \t]*(#SBATCH|#BSUB)[ \t]", re.MULTILINE)


def read_script(field: str, path: str, folder: Path | None) -> str:
    """Return a script's text, which keeps every byte but a byte order mark and the CR of a CRLF.

    A relative path starts at ``folder``.
    """
    file = on_worker(path, folder)
    try:
        if not file.is_file():
            raise InvalidJob(f"{field}={path!r} is not a file: {file} was looked for, on the Airflow worker")
        if file.stat().st_size > MAX_BYTES:
            raise InvalidJob(f"{field}={path!r} is over the limit of 4 MiB; move its data to a file of its own")
        text = file.read_bytes().decode("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise InvalidJob(f"{field}={path!r} cannot be read: {error.strerror}") from None
    if "\0" in text:
        raise InvalidJob(f"{field}={path!r} is not a text file; save it as UTF-8")
    return text.replace("\r\n" if "\n" in text else "\r", "\n")


def inline_script(text: str) -> str:
    """Return a script that is written in a DAG file, with Unix line ends and without that file's indentation."""
    text = text.replace("\r\n", "\n")
    return textwrap.dedent(text) if text.lstrip("\n")[:1].isspace() else text


def runnable(script: str) -> str:
    """Return the script with a ``#!`` line first: its own, or else bash's."""
    return script.lstrip() if script.lstrip().startswith("#!") else f"#!/usr/bin/env bash\n{script}"
