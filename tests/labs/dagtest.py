"""Run a DAG through real Airflow, as `airflow dags test` does, without paying for Airflow's imports each time."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

from tests.labs import ROOT, run, search_path, state_dir, wait_until

SETTINGS = {
    "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
    "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "300",
    "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
    "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "False",
}


@dataclass(frozen=True)
class TaskRun:
    """One task instance after the run. `log` covers all tries; `error` is the last try's exception."""

    task_id: str
    map_index: int
    state: str | None
    tries: int
    error: str | None
    error_types: list[str]
    xcom: dict[str, Any] = field(repr=False)
    rendered: dict[str, Any] = field(repr=False)
    log: str = field(repr=False)


@dataclass(frozen=True)
class DagRun:
    """A finished run: `run["train"]` is a task, `run["sweep", 2]` a mapped one."""

    state: str
    tasks: list[TaskRun]
    folder: Path
    log: str = field(repr=False)

    def __getitem__(self, key: str | tuple[str, int]) -> TaskRun:
        wanted = (key, -1) if isinstance(key, str) else key
        return {(task.task_id, task.map_index): task for task in self.tasks}[wanted]

    def mapped(self, task_id: str) -> list[TaskRun]:
        return [task for task in self.tasks if task.task_id == task_id]


def connection_env(connections: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """The variables that define these Airflow connections."""
    return {f"AIRFLOW_CONN_{name.upper()}": json.dumps(connection) for name, connection in connections.items()}


def migrated_database() -> Path:
    """An empty Airflow database on SQLite, made once for each version of Airflow. Copy it before use."""
    database = ROOT / ".lab_cache" / f"airflow-{version('apache-airflow-core')}.db"
    database.parent.mkdir(exist_ok=True)
    with database.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not database.exists():
            with tempfile.TemporaryDirectory(dir=database.parent) as home:
                url = f"sqlite:///{home}/airflow.db"
                env = {**SETTINGS, "AIRFLOW_HOME": home, "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url}
                run(sys.executable, "-m", "airflow", "db", "migrate", env=env)
                Path(home, "airflow.db").rename(database)
    return database


@dataclass(frozen=True)
class DagTester:
    """Call it to run a DAG in a process and a database of its own. Calls from several threads overlap."""

    state: Path
    #: Variables for every run.
    env: Mapping[str, str]

    def __call__(
        self,
        dag: str | Path,
        dag_id: str | None = None,
        *,
        files: Mapping[str, str] | None = None,
        connections: Mapping[str, Mapping[str, Any]] | None = None,
        env: Mapping[str, str] | None = None,
        conf: Mapping[str, Any] | None = None,
        timeout: float = 600,
    ) -> DagRun:
        """Run `dag`, a DAG file or its source. With source, `files` are written beside it."""
        home = Path(tempfile.mkdtemp(dir=self.state))
        shutil.copy(migrated_database(), home / "airflow.db")
        if isinstance(dag, str):
            for name, text in {**(files or {}), "dag.py": dag}.items():
                (home / "dags" / name).parent.mkdir(parents=True, exist_ok=True)
                (home / "dags" / name).write_text(textwrap.dedent(text))
            dag = home / "dags/dag.py"
        environment = {
            **os.environ,
            **SETTINGS,
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__CORE__DAGS_FOLDER": str(dag.resolve().parent),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home}/airflow.db",
            **self.env,
            **connection_env(connections or {}),
            **(env or {}),
        }
        request = {"file": str(dag.resolve()), "dag_id": dag_id, "conf": conf, "env": environment}
        answer = self._ask(request, timeout)
        log = (home / "output.log").read_text(errors="replace")
        if not answer:
            raise RuntimeError(f"The DAG did not run to its end:\n{log[-8000:]}")
        print(log)  # pytest shows it if the test fails.
        return DagRun(answer["state"], [TaskRun(**task) for task in answer["tasks"]], dag.parent, log)

    def _ask(self, request: dict[str, Any], timeout: float) -> dict[str, Any] | None:
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(timeout)
            line.connect(str(self.state / "socket"))
            line.sendall(json.dumps(request).encode() + b"\n")
            with line.makefile() as replies:
                pid = int(replies.readline())
                try:
                    return json.loads(replies.readline() or "null")
                except TimeoutError:
                    os.kill(pid, signal.SIGKILL)
                    return None


@contextmanager
def start_dag_tester(env: Mapping[str, str] | None = None) -> Iterator[DagTester]:
    with state_dir("dags") as state:
        own = {**os.environ, **SETTINGS, "AIRFLOW_HOME": str(state), "PATH": search_path(), **(env or {})}
        command = [sys.executable, "-m", "tests.labs.dagtest_server", str(state)]
        with (
            (state / "server.log").open("w") as log,
            subprocess.Popen(command, env=own, cwd=ROOT, stdin=subprocess.PIPE, stdout=log, stderr=log) as server,
        ):
            migrated_database()
            wait_until(lambda: (state / "ready").exists() or server.poll() is not None, "Airflow", timeout=600)
            if server.returncode is not None:
                raise RuntimeError((state / "server.log").read_text())
            try:
                yield DagTester(state, env or {})
            finally:
                server.kill()


@pytest.fixture(scope="session")
def dag_test() -> Iterator[DagTester]:
    """`dag_test(source_or_path, ...)` runs a DAG and returns its DagRun."""
    with start_dag_tester() as tester:
        yield tester
