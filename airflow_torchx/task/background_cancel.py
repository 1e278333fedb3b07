"""A process that cancels a killed task's job if the worker cannot.

SIGKILL comes five seconds after SIGTERM, and a busy API server or scheduler can take longer than that to answer.
Airflow's supervisor waits up to ``[workers] socket_cleanup_timeout`` for a task's sockets to close. The process holds
them open until the scheduler has the cancel, as a Kubernetes pod ends with that supervisor and takes all else along.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from airflow_torchx.client.cancel import cancel
from airflow_torchx.client.factory import client_for
from airflow_torchx.models.cluster import Cluster


class BackgroundCancel:
    def __init__(
        self,
        cluster: Cluster,
        app_id: str,
        get_state: Callable[[], str | None],
        must_cancel: Callable[[str | None], bool],
    ) -> None:
        """Ask Airflow for the task's state in a fork, which gets the answer even if the worker is dead by then."""
        self._pipe, child_pipe = Pipe()
        if os.fork() == 0:
            try:
                os.setsid()
                self._pipe.close()
                state = get_state()
                with suppress(OSError):
                    child_pipe.send(state)
                if must_cancel(state) and not _job_ended(child_pipe):
                    _hand_over(cluster, app_id)
            finally:
                os._exit(0)
        child_pipe.close()
        self.state: str | None = self._pipe.recv()

    def close(self, *, job_ended: bool) -> None:
        with self._pipe, suppress(OSError):
            self._pipe.send(job_ended)


def _job_ended(pipe: Connection) -> bool:
    try:
        return bool(pipe.recv())
    except (EOFError, OSError):
        return False


def _hand_over(cluster: Cluster, app_id: str) -> None:
    """Cancel in a new process, as a fork lacks the worker's threads. Return once the scheduler has the cancel."""
    command = [sys.executable, "-m", __name__]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdin
    assert process.stdout
    cluster = replace(cluster, reread=None)  # It would import Airflow, which fails in a task's environment.
    with process.stdin:
        pickle.dump((cluster, app_id), process.stdin)  # By pipe, as the cluster has the connection's credentials.
    process.stdout.read()


def main() -> None:
    """Send the cancel, close stdout to say so, and go on until the job is seen to end."""
    cluster, app_id = pickle.load(sys.stdin.buffer)
    cancel(client_for(cluster), app_id, on_sent=lambda: os.dup2(sys.stderr.fileno(), sys.stdout.fileno()))


if __name__ == "__main__":
    main()
