"""A process that cancels a killed task's job if the worker cannot.

SIGKILL comes five seconds after SIGTERM, and a busy API server or scheduler can take longer than that to answer.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from airflow_torchx.core.cluster import Cluster
from airflow_torchx.jobs.job import cancel
from airflow_torchx.schedulers import backend_for


class Deputy:
    def __init__(
        self, cluster: Cluster, app_id: str, ask: Callable[[], str | None], cancels: Callable[[str | None], bool]
    ) -> None:
        """Have a fork ``ask`` Airflow for the task's state, so that the answer is heard even if it comes too late."""
        self._line, theirs = Pipe()
        if os.fork() == 0:
            try:
                os.setsid()
                self._line.close()
                state = ask()
                with suppress(OSError):
                    theirs.send(state)
                if cancels(state) and not _dismissed(theirs):
                    _hand_over(cluster, app_id)
            finally:
                os._exit(0)
        theirs.close()
        self.state: str | None = self._line.recv()

    def leave(self, *, job_ended: bool) -> None:
        with self._line, suppress(OSError):
            self._line.send(job_ended)


def _dismissed(line: Connection) -> bool:
    try:
        return bool(line.recv())
    except (EOFError, OSError):
        return False


def _hand_over(cluster: Cluster, app_id: str) -> None:
    """Start afresh: a fork lacks the worker's threads, and Airflow would wait for it to close the worker's sockets."""
    heir = subprocess.Popen(
        [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    assert heir.stdin
    with heir.stdin:
        pickle.dump((cluster, app_id), heir.stdin)  # By pipe, as the cluster has the connection's credentials.


def main() -> None:
    cluster, app_id = pickle.load(sys.stdin.buffer)
    cancel(backend_for(cluster), app_id)


if __name__ == "__main__":
    main()
