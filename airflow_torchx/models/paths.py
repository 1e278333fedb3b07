"""Finding and reading files on the Airflow worker."""

import os
from pathlib import Path

from airflow_torchx.exceptions import InvalidJob


def on_worker(path: str, folder: Path | None) -> Path:
    """Return the file that a task means by a path: a relative one starts at the DAG file's folder."""
    return (folder or Path.cwd()) / os.path.expanduser(path.removeprefix("file://"))


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text, with Unix line ends and without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidJob(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
