"""Airflow's four real services on PostgreSQL, driven through the REST API; airflow.sh starts them."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import psutil
import psycopg2
import pytest

from tests.labs import LABS, free_port, run, search_path, state_dir, wait_until

SCRIPT = LABS / "airflow.sh"
FINAL = {"success", "failed", "skipped", "upstream_failed", "removed"}
SETTINGS = {
    "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "300",
    "AIRFLOW__CORE__MAX_ACTIVE_TASKS_PER_DAG": "64",
    "AIRFLOW__CORE__TEST_CONNECTION": "Enabled",
    "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "300",
    # Find a new file soon, and spend no time on parsing an unchanged one again.
    "AIRFLOW__DAG_PROCESSOR__BUNDLE_REFRESH_CHECK_INTERVAL": "2",
    "AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL": "2",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "60",
}


@dataclass(frozen=True)
class AirflowLab:
    state: Path
    url: str
    http: httpx.Client = field(repr=False)
    env: Mapping[str, str] = field(repr=False)

    @property
    def dags(self) -> Path:
        return Path(self.env.get("DAGS_DIR", self.state / "dags"))

    def api(self, method: str, path: str, body: Any = None, **params: Any) -> Any:
        """Call /api/v2`path` and return the JSON, or None for a GET of what does not exist."""
        reply = self.http.request(method, f"{self.url}/api/v2{path}", json=body, params=params)
        if reply.status_code == httpx.codes.NOT_FOUND and method == "GET":
            return None
        if reply.is_error:
            raise RuntimeError(f"{method} {path}: {reply.status_code} {reply.text}")
        return reply.json() if reply.content else None

    def cli(self, *args: object, check: bool = True) -> str:
        """Run `airflow ARGS` against these services."""
        return run("bash", "-c", '. "$0" && exec airflow "$@"', self.state / "env", *args, env=self.env, check=check)

    def sql(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        database = psycopg2.connect(host=str(self.state / "pg"), user="airflow", dbname="postgres")
        try:
            with database, database.cursor() as cursor:
                cursor.execute(query, values or None)
                return cursor.fetchall() if cursor.description else []
        finally:
            database.close()

    def add_dags(self, name: str, source: str | Path) -> None:
        """Put a file in the DAG folder. `trigger` waits for its DAGs to be parsed."""
        text = source.read_text() if isinstance(source, Path) else textwrap.dedent(source)
        (self.dags / f"{name}.new").write_text(text)
        (self.dags / f"{name}.new").rename(self.dags / f"{name}.py")

    def add_connection(self, conn_id: str, connection: Mapping[str, Any]) -> None:
        """Create or replace a connection."""
        if self.api("GET", f"/connections/{conn_id}"):
            self.api("DELETE", f"/connections/{conn_id}")
        extra = json.dumps(connection.get("extra", {}))
        self.api("POST", "/connections", {**connection, "connection_id": conn_id, "extra": extra})

    def add_commands(self, folder: Path) -> None:
        """Put a folder's programs, such as `slurm_lab.bin`, first on every service's PATH."""
        for program in folder.iterdir():
            (self.state / "bin" / program.name).unlink(missing_ok=True)
            (self.state / "bin" / program.name).symlink_to(program)

    def trigger(self, dag_id: str, conf: Mapping[str, Any] | None = None) -> Run:
        try:
            wait_until(lambda: self.api("GET", f"/dags/{dag_id}"), f"DAG {dag_id}", timeout=300, interval=1)
        except TimeoutError as error:
            raise TimeoutError(f"{error}: {self.api('GET', '/importErrors')}") from None
        made = self.api("POST", f"/dags/{dag_id}/dagRuns", {"logical_date": None, "conf": conf or {}})
        return Run(self, dag_id, made["dag_run_id"])

    def process(self, service: str) -> psutil.Process:
        """A service's main process."""
        return psutil.Process(int((self.state / f"run/{service}.pid").read_text().split()[0]))

    def stop(self, service: str, signal: str = "TERM") -> None:
        """Stop api-server, scheduler, dag-processor or triggerer, and wait for it to end."""
        run(SCRIPT, "stop", self.state, service, signal)

    def start(self, service: str) -> None:
        """Start a stopped service, or a further one such as "triggerer-2". It does not wait."""
        run(SCRIPT, "start", self.state, service, env=self.env)

    def restart(self, service: str, signal: str = "TERM") -> None:
        self.stop(service, signal)
        self.start(service)


@dataclass(frozen=True)
class Run:
    """A DAG run: `run["train"]` is a task, `run["sweep", 2]` a mapped one."""

    lab: AirflowLab = field(repr=False)
    dag_id: str
    run_id: str

    def __getitem__(self, key: str | tuple[str, int]) -> Task:
        return Task(self, key, -1) if isinstance(key, str) else Task(self, *key)

    @property
    def path(self) -> str:
        return f"/dags/{self.dag_id}/dagRuns/{quote(self.run_id)}"

    @property
    def state(self) -> str:
        return self.lab.api("GET", self.path)["state"]

    def wait(self, timeout: float = 300) -> str:
        """Wait for the run to end, and return its state."""
        wait_until(lambda: self.state in FINAL, f"{self} to end", timeout=timeout, interval=1)
        return self.state

    def mark(self, state: str) -> None:
        self.lab.api("PATCH", self.path, {"state": state})


@dataclass(frozen=True)
class Task:
    """A task instance. Every attribute is read afresh."""

    run: Run
    task_id: str
    map_index: int

    @property
    def path(self) -> str:
        return f"{self.run.path}/taskInstances/{self.task_id}"

    @property
    def _instance_path(self) -> str:
        return self.path if self.map_index < 0 else f"{self.path}/{self.map_index}"

    @property
    def info(self) -> dict[str, Any]:
        """The REST API's view: state, try_number, pid, trigger, rendered_fields..."""
        return self.run.lab.api("GET", self._instance_path) or {}

    @property
    def state(self) -> str | None:
        return self.info.get("state")

    def wait(self, *states: str, try_number: int = 0, timeout: float = 300) -> str:
        """Wait for one of `states` (default: any final one) in try `try_number` or later. Fail early on another end."""

        def reached() -> str | None:
            info = self.info
            if info.get("try_number", 0) < try_number:
                return None
            if states and info.get("state") in FINAL - set(states):
                raise AssertionError(f"{self} ended as {info['state']}, not {states}:\n{self.log()[-6000:]}")
            return info["state"] if info.get("state") in (states or FINAL) else None

        return str(wait_until(reached, f"{self} to be {states or 'finished'}", timeout=timeout, interval=1))

    def xcom(self, key: str = "return_value") -> Any:
        """An XCom's value, or None if there is none."""
        entry = self.run.lab.api("GET", f"{self.path}/xcomEntries/{key}", map_index=self.map_index, stringify=False)
        return entry and entry["value"]

    def log(self, try_number: int | None = None) -> str:
        """The messages that the UI shows for a try (default: the latest), the trigger's and exceptions included."""
        path = f"{self.path}/logs/{try_number or self.info['try_number']}"
        page = self.run.lab.api("GET", path, map_index=self.map_index, full_content=True) or {"content": []}
        lines = []
        for entry in page["content"]:
            lines.append(entry["event"])
            lines += [f"{error['exc_type']}: {error['exc_value']}" for error in entry.get("error_detail") or []]
        return "\n".join(lines)

    def mark(self, state: str) -> None:
        self.run.lab.api("PATCH", self._instance_path, {"new_state": state})

    def clear(self) -> None:
        which = self.task_id if self.map_index < 0 else [self.task_id, self.map_index]
        body = {"dry_run": False, "only_failed": False, "dag_run_id": self.run.run_id, "task_ids": [which]}
        self.run.lab.api("POST", f"/dags/{self.run.dag_id}/clearTaskInstances", body)

    def process(self) -> psutil.Process:
        """The process that runs the operator, while the task is running: kill it to crash the worker."""
        return psutil.Process(self.info["pid"])


@contextmanager
def start_airflow(env: Mapping[str, str] | None = None) -> Iterator[AirflowLab]:
    """Start services of one's own. `env` may hold AIRFLOW__* settings and airflow.sh's options."""
    with state_dir("airflow", SCRIPT) as state, httpx.Client(timeout=120, trust_env=False) as http:
        (state / "bin").mkdir()
        port = free_port()
        env = {**SETTINGS, "POSTGRES": "1", "PATH": search_path(state / "bin"), **(env or {})}
        run(SCRIPT, "up", state, port, env=env)
        lab = AirflowLab(state, f"http://127.0.0.1:{port}", http, env)
        http.headers["Authorization"] = f"Bearer {_admin_token(lab)}"
        # The server drops idle connections, and a request that meets such a drop fails.
        http.headers["Connection"] = "close"
        yield lab


def _admin_token(lab: AirflowLab) -> str:
    passwords = lab.state / "simple_auth_manager_passwords.json.generated"
    password = json.loads(passwords.read_text())["admin"] if lab.env.get("ALL_ADMINS") == "False" else "none"
    reply = lab.http.post(f"{lab.url}/auth/token", json={"username": "admin", "password": password})
    return reply.raise_for_status().json()["access_token"]


@pytest.fixture(scope="session")
def airflow_lab() -> Iterator[AirflowLab]:
    """The shared services. Give DAGs and connections names of your own, and restart what you stop."""
    with start_airflow() as lab:
        yield lab
