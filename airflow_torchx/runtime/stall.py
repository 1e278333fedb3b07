"""Stall detection: whether a silent program writes metrics or checkpoints, and its stacks if it does not."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import subprocess
import sys

from airflow_torchx.runtime import checkpoint_watch, processes, trainer_processes
from airflow_torchx.runtime.processes import Process


def fingerprint(metrics_file: str, checkpoint_dir: str) -> int:
    """Return a number that changes when a metric or a checkpoint is written. It compares no clocks."""
    metrics = None
    with contextlib.suppress(OSError):
        status = os.stat(metrics_file)
        metrics = status.st_mtime_ns, status.st_size
    return hash((metrics, checkpoint_watch.scan(checkpoint_dir).digest))


def show_stacks(family: list[Process]) -> bytes:
    """Return the trainers' stacks as py-spy sees them. Failing that, abort each, so that Python prints its own."""
    dumps = b""
    for process in filter(processes.is_python, trainer_processes.find(family)):
        dump = _py_spy(process)
        dumps += dump
        if not dump and processes.catches(process, signal.SIGABRT):
            if sys.platform == "linux":
                with contextlib.suppress(OSError):
                    resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
            processes.send([process], signal.SIGABRT)
    return dumps


def _py_spy(process: Process) -> bytes:
    command = ["py-spy", "dump", f"--pid={process.pid}"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=10)
    return b""
