"""Finds the file or socket to which Airflow writes a task's log."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import structlog
from airflow.sdk import conf
from airflow.utils.helpers import log_filename_template_renderer


def log_path(ti: Any) -> Path:
    """Return the path of the try's log. The names of its triggers' logs begin with that."""
    name: str = log_filename_template_renderer()(ti=ti, try_number=ti.try_number)
    return Path(conf.get("logging", "base_log_folder") or "").expanduser() / name


def log_descriptor() -> int:
    """Return the file descriptor that this process logs to. In a triggerer, it is a socket to Airflow."""
    return int(structlog.get_config()["logger_factory"].io.fileno())
