"""Paths that name a file on the Airflow worker."""

from __future__ import annotations

import os
from pathlib import Path


def on_worker(path: str, folder: Path | None) -> Path:
    """Return the file that a task means by a path: a relative one starts at the DAG file's folder."""
    return (folder or Path.cwd()) / os.path.expanduser(path.removeprefix("file://"))
