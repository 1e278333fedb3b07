"""Stall detection: whether a silent program writes metrics or checkpoints, and its stacks if it does not."""

from __future__ import annotations

import contextlib
import itertools
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator

from airflow_torchx.runtime import processes, trainer_processes
from airflow_torchx.runtime.processes import Process

_MAX_FILES = 20_000


def fingerprint(metrics_file: str, checkpoint_dir: str) -> int:
    """Return a number that changes when a metric or a checkpoint is written. It compares no clocks."""
    marks = []
    for path in itertools.islice(itertools.chain([metrics_file], _walk(checkpoint_dir)), _MAX_FILES):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            marks.append((status.st_mtime_ns, status.st_size))
    return hash(tuple(marks))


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


def _walk(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders.sort(reverse=True)  # In a tree too large to walk, the latest step's folder tends to sort last.
        yield parent
        yield from (os.path.join(parent, name) for name in files)


def _py_spy(process: Process) -> bytes:
    command = ["py-spy", "dump", f"--pid={process.pid}"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=10)
    return b""
