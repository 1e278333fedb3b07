"""One run of one replica, from its start until the last of its processes is gone."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import math
import os
import time
from collections.abc import Callable
from typing import TypedDict

from airflow_torchx.runtime.atomic_files import read
from airflow_torchx.runtime.diagnosis import rules
from airflow_torchx.runtime.diagnosis.signatures import MORE_MEMORY
from airflow_torchx.runtime.event_loop import Loop
from airflow_torchx.runtime.plan import Plan, RolePlan
from airflow_torchx.runtime.record import Failure
from airflow_torchx.runtime.replica import cause, program, result
from airflow_torchx.runtime.replica.launch import Launch
from airflow_torchx.runtime.replica.output import Stream
from airflow_torchx.runtime.replica.script_warnings import ScriptWarnings
from airflow_torchx.runtime.text import Redactor

_PIPE_SIZE, _READ_SIZE = 1 << 20, 1 << 18
_F_SETPIPE_SZ = 1031
#: A larger read means heavy output, and that the pipe is larger than Linux's default.
_LARGE_READ = 1 << 16
_FILL_SECONDS = 0.002
#: Seconds for which a filter such as ``tee`` may go on writing after the program has exited, before it gets SIGTERM.
_LAST_OUTPUT_SECONDS = 5.0
#: Seconds to wait for processes that not even SIGKILL ends at once.
_UNKILLABLE_SECONDS = 30.0
#: Seconds of output on stdout alone after which the program has surely survived what it printed on stderr.
_SURVIVED_SECONDS = 120.0


class Exit(TypedDict):
    exit_code: int
    #: Why it failed. None if it succeeded, or only exited because we stopped it.
    error: Failure | None
    result: result.Result | None
    #: Lines for the task log.
    notes: list[str]


class Run:
    """A running program, and the pipes that carry its output."""

    def __init__(
        self, loop: Loop, launch: Launch, plan: Plan, role: RolePlan, write: Callable[[str, bytes], None]
    ) -> None:
        self.launch = launch
        self._loop, self._secrets, self._grace, self._write = loop, plan["secrets"], plan["grace"], write
        # Only an sbatch script's job has no steps of ours.
        self._warnings = ScriptWarnings() if plan["scheduler"].get("steps") == [] else None
        self._has_gpu = bool(role["gpus"] or (self._warnings and os.environ.get("SLURM_JOB_GPUS")))
        self._rules = plan["failure_rules"]
        self._last_output = dict.fromkeys(("stdout", "stderr"), 0.0)
        self._streams = {name: Stream(name, plan["secrets"], self._on_output) for name in ("stdout", "stderr")}
        self._pipes: dict[int, Stream] = {}
        self._terminating = False
        self._stderr_when_stopped: str | None = None
        self._kill_at = self._exited_at = math.inf
        self._oom_kills = _oom_kills()
        (out, out_end), (err, err_end) = _pipe(), _pipe()
        try:
            self.program = program.start(launch, plan, role, out_end, err_end)
        finally:
            os.close(out_end)
            os.close(err_end)
        for pipe, stream in zip((out, err), self._streams.values()):
            self._pipes[pipe] = stream
            loop.watch(pipe, functools.partial(self._read, pipe))

    @property
    def ending(self) -> bool:
        return self._terminating or self.program.exit_code is not None

    def stop(self, grace: float | None) -> None:
        """Send SIGTERM, and SIGKILL after ``grace`` seconds. With None, the scheduler sends the SIGKILL."""
        self.program.reap()
        if self.program.exit_code is None and self._stderr_when_stopped is None:
            self._drain()
            self._stderr_when_stopped = self._streams["stderr"].tail
        self._terminating = True
        self._kill_at = min(self._kill_at, math.inf if grace is None else self._loop.now + grace)
        self.program.terminate()

    def flush(self) -> None:
        for stream in self._streams.values():
            stream.flush()

    def poll(self) -> Exit | None:
        """Reap and signal the program's processes as needed. Return how the run ended, once they are all gone."""
        self.program.reap()
        exit_code = self.program.exit_code
        if self._loop.now >= self._kill_at:
            self.program.kill()
        if exit_code is None:
            return None
        self._exited_at = min(self._exited_at, self._loop.now)
        if self.program.family() and self._loop.now < self._kill_at + _UNKILLABLE_SECONDS:
            if self._terminating or not self._pipes or self._loop.now > self._exited_at + _LAST_OUTPUT_SECONDS:
                self.stop(None if self._terminating else self._grace)
            return None
        self.program.kill()
        self._drain()
        for pipe in list(self._pipes):
            self._close(pipe)
        notes = self._warnings.at_exit(self.program.pid, exit_code) if self._warnings else []
        return Exit(
            exit_code=cause.shell_exit_code(exit_code),
            error=self._explain(exit_code, notes) if exit_code else None,
            result=result.read(self.launch.result_file, Redactor(self._secrets).text),
            notes=notes,
        )

    def _on_output(self, stream: str, data: bytes) -> None:
        self._last_output[stream] = self._loop.now
        if self._warnings:
            self._warnings.read(data)
        self._write(stream, data)

    def _explain(self, exit_code: int, notes: list[str]) -> Failure | None:
        stderr, stdout = self._streams["stderr"].tail, self._streams["stdout"].tail
        if self._stderr_when_stopped is None:
            error: Failure | None = self._explain_own_exit(exit_code, stderr, stdout)
        else:
            error = cause.last_traceback(exit_code, self._stderr_when_stopped, has_gpu=self._has_gpu)
        if error:
            rules.apply(self._rules, error, cause.shell_exit_code(exit_code), (stderr, stdout), notes)
        return error

    def _explain_own_exit(self, exit_code: int, stderr: str, stdout: str) -> Failure:
        is_old = self._last_output["stdout"] > self._last_output["stderr"] + _SURVIVED_SECONDS
        error = cause.explain(
            exit_code, stderr, stdout, has_gpu=self._has_gpu, is_script=bool(self._warnings), stderr_is_old=is_old
        )
        if error["exit_code"] == 137 and _oom_kills() > self._oom_kills:
            error["kind"], error["message"] = "out_of_memory", "killed by the kernel for using too much memory"
            error["memory"], error["hint"] = "host", MORE_MEMORY
        return error

    def _read(self, pipe: int) -> None:
        try:
            data = os.read(pipe, _READ_SIZE)
        except BlockingIOError:
            return
        if data:
            self._pipes[pipe].feed(data)
            if _LARGE_READ < len(data) < _READ_SIZE:
                time.sleep(_FILL_SECONDS)  # Let the pipe fill: each write that wakes this process holds the program up.
        else:
            self._close(pipe)

    def _drain(self) -> None:
        # Take as much as a pipe can hold. Reading on until it is empty could go on for ever.
        for _ in range(_PIPE_SIZE // _READ_SIZE):
            for pipe in list(self._pipes):
                self._read(pipe)
        self.flush()

    def _close(self, pipe: int) -> None:
        self._loop.forget(pipe)
        os.close(pipe)
        self._pipes.pop(pipe).feed(b"")


def _pipe() -> tuple[int, int]:
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    with contextlib.suppress(OSError):  # A large pipe lets the program go on while the disk is slow.
        fcntl.fcntl(reading, _F_SETPIPE_SZ, _PIPE_SIZE)
    return reading, writing


def _oom_kills() -> int:
    """Return how many processes the kernel has killed on this host for want of memory."""
    with contextlib.suppress(OSError, IndexError):
        return int((read("/proc/vmstat") or "").split("\noom_kill ")[1].split()[0])
    return 0
