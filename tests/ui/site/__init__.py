"""The page as a site serves it: a real API server with logins, beside the lab's services, and a browser."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
from playwright.sync_api import expect, sync_playwright

from tests.labs import ROOT, free_port, wait_until

HERE = Path(__file__).parent
ROLES = {"viewer": "viewer", "outsider": "viewer", "no_logs": "viewer", "no_xcoms": "viewer", "admin": "admin"}
PASSWORD = "correct horse"
PATIENCE_MS = 120_000

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    http: httpx.Client

    def token(self, user):
        reply = self.http.post(f"{self.url}/auth/token", json={"username": user, "password": PASSWORD})
        return reply.raise_for_status().json()["access_token"]

    def cookie(self, user):
        return {"name": "_token", "value": self.token(user), "url": f"{self.url}/"}

    def get(self, route, task, user="viewer", **query):
        """Ask one of the plugin's routes about a lab's task."""
        where = {"dag_id": task.run.dag_id, "run_id": task.run.run_id, "task_id": task.task_id}
        headers = {"Authorization": f"Bearer {self.token(user)}"} if user else {}
        params = {**where, "map_index": task.map_index, **query}
        return self.http.get(f"{self.url}/torchx{route}", params=params, headers=headers)

    def address(self, task):
        mapped = f"/mapped/{task.map_index}" if task.map_index >= 0 else ""
        return f"{self.url}/dags/{task.run.dag_id}/runs/{quote(task.run.run_id)}/tasks/{task.task_id}{mapped}"


@contextmanager
def start_server(lab):
    port, passwords = free_port(), lab.state / "page-passwords.json"
    passwords.write_text(json.dumps(dict.fromkeys(ROLES, PASSWORD)))
    # Under a path, as behind a proxy: nothing may count on being at the root.
    url = f"http://127.0.0.1:{port}/airflow"
    settings = {
        "PYTHONPATH": f"{HERE}:{ROOT}",
        "PAGE_SERVER": "1",  # It tells this server's Slurm commands from the workers'.
        "AIRFLOW__API__BASE_URL": url,
        "AIRFLOW__CORE__AUTH_MANAGER": "auth_manager.PerDagAuthManager",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "False",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(f"{user}:{role}" for user, role in ROLES.items()),
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": passwords,
    }
    command = ["bash", "-c", '. "$0" && exec env "$@"', lab.state / "env", *(f"{k}={v}" for k, v in settings.items())]
    command += ["airflow", "api-server", "--apps", "core", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with (
        open(lab.state / "run/page-server.log", "a") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **lab.env}) as process,
        httpx.Client(timeout=120, trust_env=False, headers={"Connection": "close"}) as http,
    ):
        try:
            wait_until(lambda: _answers(http, url), "the API server", timeout=300, interval=0.5)
            yield Server(url, psutil.Process(process.pid), http)
        finally:
            process.send_signal(signal.SIGKILL)


def _answers(http, url):
    try:
        return http.get(f"{url}/api/v2/version").is_success
    except httpx.TransportError:
        return False


def install_dags(lab, slurm):
    lab.add_commands(slurm.bin)
    lab.add_connection("page_cluster", slurm.connection)
    lab.add_connection("page_local", {"conn_type": "torchx", "extra": {"scheduler": "local"}})
    extra = {**slurm.ssh_connection["extra"], "prices": {"cpu_hour": 0.04, "gpu_hour": 2.5}}
    lab.add_connection("page_ssh", {**slurm.ssh_connection, "extra": extra})
    (lab.dags / "page_job").mkdir(exist_ok=True)
    for program in ("fit.py", "trial.py"):
        shutil.copy(HERE / program, lab.dags / "page_job")
    lab.add_dags("page", HERE / "dags.py")


@contextmanager
def signed_in(server, **options):
    """Give a browser context in which "viewer" has signed in."""
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        context = browser.new_context(**{"viewport": {"width": 1600, "height": 1000}, **options})
        context.set_default_timeout(PATIENCE_MS)
        context.add_cookies([server.cookie("viewer")])
        yield context
        browser.close()
