"""Keeping a trigger's log file, which a triggerer empties when the same try is deferred to it again."""

from __future__ import annotations

import glob
import time
from contextlib import suppress
from typing import Any

from airflow.sdk import conf

from airflow_torchx._compat.logs import log_path


def set_aside_trigger_logs(ti: Any) -> None:
    """Rename the try's trigger logs, where this host sees them. Airflow shows all files that begin with the name.

    A trigger is not told which file is its own. One that another triggerer has open goes on growing under its new name.
    """
    if conf.getboolean("logging", "remote_logging", fallback=False):  # Uploads append, and go by the file's name.
        return
    with suppress(Exception):  # A site's own file names may need more than a worker knows. The job keeps its own logs.
        log = log_path(ti)
        for path in log.parent.glob(f"{glob.escape(log.name)}.trigger.*.log"):
            path.rename(f"{path}.{time.time_ns()}")
