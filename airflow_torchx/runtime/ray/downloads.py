"""What runs on each node when a job's files are fetched, for ``backends/ray/file_source.py``."""

from __future__ import annotations

import socket

from airflow_torchx.runtime import remote_ops, transfer
from airflow_torchx.runtime.ray.driver_config import logs_folder
from airflow_torchx.runtime.transfer import File, Listing


def list_on_hosts(hosts: list[str], bases: list[str], path: str, is_private: bool) -> tuple[str, Listing] | None:
    """Return this host's name and listing. Other hosts count only for a folder that the task's earlier jobs shared."""
    host = socket.gethostname()
    return (host, transfer.list_files(bases, path, is_private)) if is_private or host in hosts else None


def copy_to_logs(batches: dict[str, list[tuple[File, int, int]]]) -> None:
    """Write each batch as one file in the log folder. That of a file which has changed comes out short."""
    for name, pieces in batches.items():
        remote_ops.write({f"{logs_folder()}/{name}": b"".join(filter(None, transfer.read_pieces(pieces)))})


def remove_from_logs(name: str) -> None:
    remote_ops.remove([f"{logs_folder()}/{name}"])
