"""What the commands share: finding the cluster, and printing."""

from __future__ import annotations

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

from tabulate import tabulate  # type: ignore[import-untyped, unused-ignore]

from airflow_torchx.backends.client import ClusterClient
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.models.handle import Handle
from airflow_torchx.runtime.text import readable


def backend_of(args: Namespace, **defaults: object) -> ClusterClient:
    """Return the cluster that the arguments name. ``--cfg`` is laid over ``defaults``."""
    handle = Handle.parse(args.handle) if "handle" in args else None
    hook = TorchXHook(args.conn_id, args.scheduler, {**defaults, **_cfg(args.cfg)}, folder=Path.cwd())
    return (hook.for_handle(str(handle)) if handle else hook).client


def keep_logging_off_stdout() -> None:
    """Airflow does this only for commands that take ``--output``. Its warnings would land in ``logs > file``."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stdout:
            handler.setStream(sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    cells = [{name.upper(): "-" if value is None else plain(value) for name, value in row.items()} for row in rows]
    print(tabulate(cells, headers="keys", tablefmt="plain", disable_numparse=True))


def plain(value: object) -> str:
    """Return a job's text without anything that would steer the terminal."""
    return readable(str(value).encode(errors="replace")).replace("\r", "")


def one_line(value: object) -> str:
    return " ".join(plain(value).split())


def task_name(task_id: str, map_index: int) -> str:
    return task_id if map_index < 0 else f"{task_id}[{map_index}]"


def span(seconds: float) -> str:
    """Return a duration in its largest unit, as in ``3d``."""
    size, unit = next((each for each in ((86400, "d"), (3600, "h"), (60, "m")) if seconds >= each[0]), (1, "s"))
    return f"{max(0, int(seconds // size))}{unit}"


def _cfg(pairs: Sequence[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise InvalidJob(f"--cfg={pair!r} has no value; write KEY=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)
