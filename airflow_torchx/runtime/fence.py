"""Fencing: a job whose leader's host is cut off kills its programs before another job takes its place.

A scheduler cannot end what runs on a host that it cannot reach, but it lets the job be requeued or resubmitted. Both
leave a marker in the job's folder, and wait for ``record.FENCE_SECONDS``. A leader that sees such a marker kills its
programs, and so does one that can reach neither the folder nor the scheduler.
"""

from __future__ import annotations

import contextlib
import threading
import time

from airflow_torchx.runtime import atomic_files, record, uncached
from airflow_torchx.runtime.allocation import Allocation

#: Seconds between two reads of the job's folder.
POLL_SECONDS = 5
_SCHEDULER_TIMEOUT = 15


class Fence:
    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        #: How many times the scheduler has requeued the job.
        self.run = 0
        self._disk_silence = 0.0

    def announce_requeue(self) -> None:
        """Write the marker that stops the job's earlier run."""
        marker = self._allocation.folder.requeue_marker
        self.run = 1
        while uncached.exists(marker(self.run)):
            self.run += 1
        with contextlib.suppress(OSError):  # A job can start on a full disk.
            atomic_files.write(marker(self.run), b"")

    def check_markers(self) -> bool:
        """Return whether the job must stop. If another is taking its place, kill its programs and exit instead."""
        try:
            reason = self._allocation.folder.stop_reason(self.run)
        except OSError:  # A job that runs outlasts a fault of the disk.
            return False
        self._disk_silence = 0.0
        if reason in record.REPLACED and self._allocation.enforces_limits:
            self._allocation.kill_programs()
            # The record and the folder are no longer this run's to change.
            raise SystemExit(f"Job {self._allocation.scheduler_id} was {reason}, so what was left of it is killed")
        return bool(reason)

    def start_watchdog(self, timeout: float) -> None:
        """Watch the disk from a thread, since the main one may be blocked on it."""
        threading.Thread(target=self._watch_disk, args=(timeout,), daemon=True).start()

    def kill_if_isolated(self) -> bool:
        """Kill this host's programs unless the scheduler confirms that the job runs. Return whether it did so."""
        answers: list[bool] = []
        # The scheduler's commands may be on a disk that hangs.
        thread = threading.Thread(target=lambda: answers.append(self._allocation.confirms_running()), daemon=True)
        thread.start()
        thread.join(_SCHEDULER_TIMEOUT)
        if any(answers):
            return False
        self._allocation.kill_programs()
        return True

    def _watch_disk(self, timeout: float) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            self._disk_silence += POLL_SECONDS  # A clock would also count the time for which the job is suspended.
            if self._disk_silence > timeout + POLL_SECONDS:
                self._disk_silence = 0.0
                self.kill_if_isolated()
