"""Finds the cluster that a command's arguments name."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from airflow_torchx._compat.stored_jobs import states_that_name
from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.exceptions import InvalidJob, TorchXError
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.task.state import decode


def get_client(args: Namespace, **defaults: object) -> ClusterClient:
    """Return the cluster's client. ``defaults`` are scheduler options, which ``--cfg`` overrides."""
    return get_hook(args, **defaults).client


def get_hook(args: Namespace, **defaults: object) -> TorchXHook:
    for pair in args.cfg:
        if "=" not in pair:
            raise InvalidJob(f"--cfg={pair!r} has no value; write KEY=VALUE")
    conn_id, cfg = args.conn_id, {**defaults, **dict(pair.split("=", 1) for pair in args.cfg)}
    if not conn_id and "handle" in args and (where := _fallback_of(args.handle.strip())):
        conn_id, cfg = where["torchx_conn_id"], {**where["cfg"], **cfg}
    hook = TorchXHook(conn_id, args.scheduler, cfg, folder=Path.cwd())
    return hook.for_handle(args.handle) if "handle" in args else hook


def _fallback_of(handle: str) -> dict[str, Any] | None:
    """Return where a job is that a task sent to one of its fallbacks. Its user may not know which it was."""
    with suppress(SQLAlchemyError, TorchXError):  # These commands also work where there is no database.
        for state in filter(None, map(decode, states_that_name(handle))):
            latest = [{"handle": state.job.handle, **state.job.where}] if state.job else []
            for attempt in (*state.attempts, *latest):
                if attempt["handle"] == handle and attempt.get("fallback"):
                    return dict(attempt)
    return None
