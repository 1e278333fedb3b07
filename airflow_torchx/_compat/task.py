"""Facts about a running task instance that the Task SDK has no public interface for."""

from pathlib import Path
from typing import Any

import structlog
from airflow.sdk import Context, conf
from airflow.sdk.execution_time.context import context_to_airflow_vars
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.sdk.execution_time.timeout import TimeoutPosix
from airflow.utils.helpers import log_filename_template_renderer

#: The ``next_method`` with which a task resumes after its trigger has raised or timed out.
TRIGGER_FAILED = "__fail__"


def state_of(ti: Any) -> str | None:
    """Fetch a task instance's current state from Airflow. Return None if it was cleared or deleted."""
    found = RuntimeTaskInstance.get_task_states(ti.dag_id, ti.map_index, [ti.task_id], run_ids=[ti.run_id])
    state = next(iter(found.get(ti.run_id, {}).values()), None)
    return state and str(getattr(state, "value", state))


def trace_of(ti: Any) -> str | None:
    """Return the task instance's trace context. Airflow makes a new one at each clear, also with tracing off."""
    return (ti.context_carrier or {}).get("traceparent")


def loop_index(context: Context) -> int | None:
    """Return the iteration of the loop that the task is in. Loops came with Airflow 3.4."""
    return getattr(dict(context).get("loop"), "index", None)


def context_variables(context: Context) -> dict[str, str]:
    """Return the ``AIRFLOW_CTX_*`` variables that Airflow's own operators give to their programs."""
    return context_to_airflow_vars(context, in_env_var_format=True)


def is_timeout_handler(handler: object) -> bool:
    """Return whether a handler of SIGALRM is the one by which Airflow enforces ``execution_timeout``."""
    return isinstance(getattr(handler, "__self__", None), TimeoutPosix)


def log_path(ti: Any) -> Path:
    """Return the path of the try's log. The names of its triggers' logs begin with that."""
    name: str = log_filename_template_renderer()(ti=ti, try_number=ti.try_number)
    return Path(conf.get("logging", "base_log_folder") or "").expanduser() / name


def log_descriptor() -> int:
    """Return the file descriptor that this process logs to. In a triggerer, it is a socket to Airflow."""
    return int(structlog.get_config()["logger_factory"].io.fileno())
