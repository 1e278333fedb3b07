"""Reads the use of a replica's GPUs from nvidia-smi."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from typing import NamedTuple

from airflow_torchx.runtime import processes

# A GPU that is split by MIG has "[N/A]" for its utilization.
_ROW = re.compile(rb"^(\d+), (\d+), (\d+)\s*$", re.MULTILINE)
_PERIOD_MS = 2000
_PIPE_SIZE = 1 << 16


class GpuUse(NamedTuple):
    #: The mean over the GPUs, from 0 to 100.
    percent: float
    #: Of the fullest GPU.
    memory_mb: int


class GpuReader:
    """Keeps one nvidia-smi looping, as it takes far more to start than to answer. Nothing ever waits for it.

    :param count: How many GPUs the replica asked for.
    """

    def __init__(self, count: int) -> None:
        self._ids = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._count = len(self._ids.split(",")) if self._ids else count
        self._process: subprocess.Popen[bytes] | None = None
        self._unfinished = b""

    def read(self) -> GpuUse | None:
        """Return the use since the last call, or None if nvidia-smi has not told it for exactly the replica's GPUs."""
        if not self._process:
            self._start()
            return None
        assert self._process.stdout
        try:
            data = os.read(self._process.stdout.fileno(), _PIPE_SIZE)
        except BlockingIOError:
            return None
        if not data:  # It has exited. The next call starts another.
            processes.helpers.discard(self._process.pid)
            self._process.stdout.close()
            self._process = None
        lines, _, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        rows = [tuple(map(int, row)) for row in _ROW.findall(lines)]
        if not rows or len({index for index, _, _ in rows}) != self._count:
            return None
        return GpuUse(sum(percent for _, percent, _ in rows) / len(rows), max(memory for _, _, memory in rows))

    def close(self) -> None:
        if process := self._process:
            process.kill()

    def _start(self) -> None:
        query = ["--query-gpu=index,utilization.gpu,memory.used", "--format=csv,noheader,nounits"]
        command = ["nvidia-smi", *query, f"--loop-ms={_PERIOD_MS}", *([f"--id={self._ids}"] if self._ids else [])]
        with contextlib.suppress(OSError):
            null = subprocess.DEVNULL
            self._process = subprocess.Popen(command, stdin=null, stdout=subprocess.PIPE, stderr=null, cwd="/")
            processes.helpers.add(self._process.pid)
            assert self._process.stdout
            os.set_blocking(self._process.stdout.fileno(), False)
