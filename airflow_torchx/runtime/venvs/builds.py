"""The numbered builds of one environment, of which the last one counts.

Hosts agree through files that only the first writer can create, as a shared disk's locks may not reach other hosts.
A build's first outcome stands. So one that was given up for dead is never used, even if it does finish.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import sys

from airflow_torchx.runtime import atomic_files, processes, uncached

RUNNING, READY, FAILED, KILLED = "running", "ready", "failed", "killed"
#: Seconds between a builder's signs of life, and the silence after which other hosts take it for dead.
HEARTBEAT, SILENCE = 2, 60


class Build:
    """One try at building an environment. ``path`` is the environment's own folder."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.log = f"{path}.log"
        #: Holds the files of requirements, and so perhaps credentials, while the build runs.
        self.scratch = f"{path}.scratch"
        self._claim, self._outcome = f"{path}.claim", f"{path}.outcome"

    @classmethod
    def last(cls, folder: str) -> Build | None:
        numbers = [int(name.partition(".")[0]) for name in uncached.names(folder) if name.endswith(".claim")]
        return cls(f"{folder}/{max(numbers)}") if numbers else None

    def next(self) -> Build:
        folder, number = os.path.split(self.path)
        return Build(f"{folder}/{int(number) + 1}")

    def claim(self) -> bool:
        """Make this process the builder, unless another was first."""
        me = json.dumps([_process_table(), os.getpid(), os.urandom(8).hex()])
        atomic_files.write(self._claim, me.encode(), replace=False)
        return atomic_files.read(self._claim) == me

    def heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._claim)

    def end(self, outcome: str) -> None:
        """Write the outcome, unless there is one. Delete whatever is of no more use."""
        atomic_files.write(self._outcome, outcome.encode(), replace=False)
        shutil.rmtree(self.scratch, ignore_errors=True)
        if atomic_files.read(self._outcome) in (FAILED, KILLED):
            self.discard()

    def discard(self) -> None:
        for folder in (self.path, self.scratch):
            shutil.rmtree(folder, ignore_errors=True)

    def state(self) -> str:
        """Return the outcome, or ``RUNNING``. A build whose builder has died is ended here."""
        if not atomic_files.read(self._outcome) and self._builder_is_dead():
            self.end(KILLED)
        return atomic_files.read(self._outcome) or RUNNING

    def is_intact(self) -> bool:
        """Return whether the environment is still there. Sites delete old files from their scratch disks."""
        return uncached.exists(f"{self.path}/pyvenv.cfg") and uncached.exists(f"{self.path}/bin/python3")

    def _builder_is_dead(self) -> bool:
        with open(self._claim, opener=uncached.open_current) as file:
            last_beat, text = os.fstat(file.fileno()).st_mtime, file.read()
        table, pid, _ = json.loads(text) if text else (None, 0, None)  # Without hard links, it is empty for a moment.
        if table and table == _process_table() and not processes.read_proc(pid, "cmdline"):
            return True
        # The disk's own clock is asked, as those of two hosts may differ.
        folder = os.path.dirname(self.path)
        os.utime(folder)
        return os.stat(folder).st_mtime - last_beat > SILENCE


def site_packages(venv: str) -> str:
    name = "pypy" if sys.implementation.name == "pypy" else "python"
    return f"{venv}/lib/{name}{sys.version_info[0]}.{sys.version_info[1]}{'t' * ('t' in sys.abiflags)}/site-packages"


def _process_table() -> str | None:
    """Return a name that is equal for all processes that see each other's ids, or None if there is no /proc."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None
