"""Fencing: a job whose leader's host is cut off kills its programs before another job takes its place.

The scheduler cannot end what runs on a host that it cannot reach, but it lets the job be requeued or resubmitted. Both
leave a marker in the job's folder, and wait for ``record.FENCE_SECONDS``. A leader that sees such a marker kills its
programs, and so does one that can reach neither the folder nor the scheduler.
"""

from __future__ import annotations

import contextlib
import threading
import time

from airflow_torchx.runtime.allocation import Allocation

#: Seconds between two reads of the job's folder.
POLL_SECONDS = 5
_SCHEDULER_TIMEOUT = 15


class IsolationWatchdog:
    """Kills the programs on this host once the shared disk is silent for too long, unless the scheduler answers.

    It has a thread of its own, since the leader's main thread may be blocked on that disk.
    """

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._silence = 0.0

    def start(self, timeout: float) -> None:
        threading.Thread(target=self._watch, args=(timeout,), daemon=True).start()

    def reset(self) -> None:
        """Record that the disk has answered."""
        self._silence = 0.0

    def _watch(self, timeout: float) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            self._silence += POLL_SECONDS  # A clock would also count the time for which the job is suspended.
            if self._silence > timeout + POLL_SECONDS:
                self.reset()
                if not is_confirmed(self._allocation):
                    self._allocation.kill_programs()


def is_confirmed(allocation: Allocation) -> bool:
    """Return whether the scheduler says in time that the job runs. Its commands may be on a disk that hangs."""
    confirmed = threading.Event()

    def ask() -> None:
        with contextlib.suppress(OSError):
            if allocation.confirms_running():
                confirmed.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_SCHEDULER_TIMEOUT)
    return confirmed.is_set()
