"""Finds the cluster that a command's arguments name."""

from argparse import Namespace
from pathlib import Path

from airflow_torchx.backends.client import ClusterClient
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.hooks import TorchXHook


def get_client(args: Namespace, **defaults: object) -> ClusterClient:
    """Return the cluster's client. ``defaults`` are scheduler options, which ``--cfg`` overrides."""
    return get_hook(args, **defaults).client


def get_hook(args: Namespace, **defaults: object) -> TorchXHook:
    for pair in args.cfg:
        if "=" not in pair:
            raise InvalidJob(f"--cfg={pair!r} has no value; write KEY=VALUE")
    cfg = {**defaults, **dict(pair.split("=", 1) for pair in args.cfg)}
    hook = TorchXHook(args.conn_id, args.scheduler, cfg, folder=Path.cwd())
    return hook.for_handle(args.handle) if "handle" in args else hook
