"""Writes the job's record for the leader, and gets the outcome onto the disk even if that is full."""

from __future__ import annotations

import contextlib
import json
import os
import time

from airflow_torchx.runtime import atomic_files, record
from airflow_torchx.runtime.record import JobFolder, Record, failure

_HEARTBEAT_SECONDS = 60
#: Tries to write the outcome, a second apart.
_LAST_TRIES = 60
_EVENTS_IN_A_SUMMARY = 20


class RecordWriter:
    """Saves records and never raises. A write that fails is skipped, but for the outcome, which is retried."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._saved = b""
        self._next_heartbeat = 0.0
        self._reserved = 0
        with contextlib.suppress(OSError):
            self._reserved = os.path.getsize(atomic_files.reserve_of(folder.record))

    def save(self, current: Record) -> None:
        """Write the record if it differs from the last one that was written."""
        if current["ended"]:
            self._save_outcome(current)
            return
        data = json.dumps(current).encode()
        if data != self._saved:
            with contextlib.suppress(OSError):
                atomic_files.write(self._folder.record, data)
                self._saved = data
                self._keep_room_for(len(data))
        # The file's time shows other hosts that the leader is alive, and takes no room on the disk.
        if time.monotonic() >= self._next_heartbeat:
            with contextlib.suppress(OSError):
                os.utime(self._folder.record if self._saved else self._folder.claim)
                self._next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS

    def _keep_room_for(self, size: int) -> None:
        if self._reserved < size + record.OUTCOME_ROOM // 2:
            room = 2 * size + record.OUTCOME_ROOM
            atomic_files.write(atomic_files.reserve_of(self._folder.record), os.urandom(room))
            self._reserved = room

    def _save_outcome(self, outcome: Record) -> None:
        data = json.dumps(outcome).encode()
        for _ in range(_LAST_TRIES):
            problem = self._write_outcome(data)
            if not problem:
                return
            time.sleep(1)
        self._write_outcome(json.dumps(_summary(outcome, problem)).encode())

    def _write_outcome(self, data: bytes) -> OSError | None:
        write = atomic_files.write_or_use_reserve if len(data) <= self._reserved else atomic_files.write
        try:
            write(self._folder.record, data)
        except OSError as error:
            return error
        return None


def _summary(outcome: Record, problem: OSError | None) -> Record:
    """Return the outcome without its large parts. A job whose result is lost has failed, as others may need it."""
    summary, error = outcome.copy(), outcome["error"]
    summary["events"], summary["result"] = outcome["events"][-_EVENTS_IN_A_SUMMARY:], None
    if error:
        summary["error"] = shorter = error.copy()
        shorter["traceback"] = None
    elif outcome["result"] is not None:
        summary["error"] = failure("application", f"the job finished, but its result could not be stored: {problem}")
    return summary
