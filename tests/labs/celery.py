"""Airflow with the Celery executor on a real Redis. Each worker, and each pod, is a host of its own."""

from __future__ import annotations

import base64
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.labs import free_port, state_dir, wait_until
from tests.labs.services import AirflowLab, start_airflow

#: A second user for `run_as_user`, with a home of its own. It has root's id, so that it can read any checkout.
OTHER_USER = "ada"

#: Gives a command its own host name and disk. Every host has its disk at the same path, and cannot see the others'.
_BECOME_HOST = f"""
state=$1 name=$2 airflow_env=$3; shift 3
disk=$state/disk
hostname "$name"
mount --bind "$state/hosts/$name" "$disk"
mount -t tmpfs none "$state/hosts"
{{ cat /etc/hosts; echo "127.0.0.1 $name"; }} > "$disk/hosts"
{{ cat /etc/passwd; echo "{OTHER_USER}:*:0:0::$disk/{OTHER_USER}:/bin/sh"; }} > "$disk/passwd"
mount --bind "$disk/hosts" /etc/hosts
mount --bind "$disk/passwd" /etc/passwd
. "$airflow_env"
export HOME=$disk TMPDIR=$disk AIRFLOW_HOME=$disk/airflow C_FORCE_ROOT=1
exec "$@"
"""


@dataclass(frozen=True)
class Host:
    """Namespaces that end with their first process, as a container's do."""

    disk: Path
    process: subprocess.Popen

    @property
    def output(self) -> str:
        return (self.disk / "output").read_text(errors="replace")

    def task_log(self, dag_id: str) -> str:
        return "".join(path.read_text() for path in self.disk.glob(f"airflow/logs/dag_id={dag_id}/*/*/*.log"))

    def main_process(self) -> psutil.Process:
        return psutil.Process(self.process.pid).children()[0]

    def task_process(self) -> psutil.Process:
        """Return the process that runs the operator."""
        children = self.main_process().children(recursive=True)
        return next(child for child in children if " ".join(child.cmdline()).startswith("airflow worker --"))


@dataclass(frozen=True)
class CeleryLab:
    airflow: AirflowLab
    broker: str
    state: Path
    cleanup: ExitStack

    def start_worker(self, name: str) -> Host:
        """Start a worker with one slot. This does not wait."""
        options = ("--concurrency=1", "--skip-serve-logs", "--without-mingle", "--without-gossip")
        return self._start_host(name, "airflow", "celery", "worker", *options)

    def start_pod(self, queue: str) -> Host:
        """Take a task from a queue that no worker serves, and run it with the Kubernetes executor's command."""
        import redis

        with redis.Redis.from_url(self.broker) as broker:
            message = json.loads(wait_until(lambda: broker.rpop(queue), f"a task in {queue}", timeout=300))
        (workload,), _, _ = json.loads(base64.b64decode(message["body"]))
        module = "airflow.sdk.execution_time.execute_workload"
        return self._start_host("pod", sys.executable, "-m", module, "--json-string", workload)

    def redeliver(self) -> None:
        """Queue again each task that has run for over a second, as a worker does after the visibility timeout."""
        import kombu

        with kombu.Connection(self.broker, transport_options={"visibility_timeout": 1}) as connection:
            connection.default_channel.qos.restore_visible(interval=1)

    def _start_host(self, name: str, *command: str) -> Host:
        disk = self.state / "hosts" / name
        (disk / OTHER_USER).mkdir(parents=True)
        unshare = ("unshare", "--uts", "--pid", "--mount-proc", "--kill-child")
        become = ("bash", "-ec", _BECOME_HOST, "host", self.state, name, self.airflow.state / "env")
        return Host(disk, self.cleanup.enter_context(_running(disk / "output", *unshare, *become, *command)))


@contextmanager
def _running(output: Path, *command: object) -> Iterator[subprocess.Popen]:
    """Run a command that ends with the block, or with this process."""
    argv = ["setpriv", "--pdeathsig=KILL", *map(str, command)]
    with (
        output.open("w") as log,
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=output.parent) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_celery() -> Iterator[CeleryLab]:
    """Start Redis and Airflow's services, with no worker yet."""
    with state_dir("celery") as state, ExitStack() as cleanup:
        (state / "disk").mkdir()
        port = free_port()
        redis = ("redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "")
        cleanup.enter_context(_running(state / "redis.log", *redis))
        broker = f"redis://127.0.0.1:{port}/0"
        settings = {
            "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
            "AIRFLOW__CELERY__BROKER_URL": broker,
            "AIRFLOW__CELERY__RESULT_BACKEND": broker,
            "AIRFLOW__CELERY__OPERATION_TIMEOUT": "120",
            "AIRFLOW__CELERY__SYNC_PARALLELISM": "1",
        }
        yield CeleryLab(cleanup.enter_context(start_airflow(settings)), broker, state, cleanup)
