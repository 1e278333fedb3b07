"""Kills the program of a supervisor that was killed. If the job goes on without that slot, no scheduler does so."""

from __future__ import annotations

import os
import signal

from airflow_torchx.runtime import processes

_MARK = "TORCHX_GUARD"


class Guard:
    """A fork of the supervisor. It holds the link to the leader open, so no spare starts before it has finished."""

    def __init__(self) -> None:
        #: The variable that marks the program's processes, which may have left their parents and sessions.
        self.mark = {_MARK: os.urandom(8).hex()}
        waiting, lifeline = os.pipe()
        self._lifeline = open(lifeline, "wb")  # noqa: SIM115 - it stays open until `dismiss`, or our death.
        # In the fork they stay blocked, or each would reach the supervisor's loop a second time.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pid = os.fork()
            if not self.pid:
                self._kill_after_supervisor(waiting)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
            os.close(waiting)

    def dismiss(self) -> None:
        self._lifeline.close()

    def _kill_after_supervisor(self, waiting: int) -> None:
        try:
            self._lifeline.close()
            os.setsid()
            os.read(waiting, 1)
            processes.kill_marked(_MARK, self.mark[_MARK])
        finally:
            os._exit(0)
