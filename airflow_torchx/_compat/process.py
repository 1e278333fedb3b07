"""Tells Airflow's processes from plain scripts. Every ``airflow`` command loads it, so it imports no Airflow."""

import os
import sys

_CONTEXT = "_AIRFLOW_PROCESS_CONTEXT"


def act_as_service() -> None:
    """Have the Task SDK look connections up in the database too, as it does in the scheduler."""
    os.environ.setdefault(_CONTEXT, "server")


def started_by_airflow() -> bool:
    """Return whether this process is a task or one of Airflow's services, and not a plain script."""
    task_runner = sys.modules.get("airflow.sdk.execution_time.task_runner")
    return _CONTEXT in os.environ or getattr(task_runner, "SUPERVISOR_COMMS", None) is not None
