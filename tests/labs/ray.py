"""A real two-node Ray cluster with no route out; ray.sh says how it is built."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import pytest

from tests.labs import LABS, free_port, run, search_path, state_dir, wait_until

SCRIPT = LABS / "ray.sh"


@dataclass
class RayLab:
    """Hosts ray-head and ray-worker, each with 4 CPUs and 4 GiB. The worker also has 2 pretend GPUs and 2 widgets."""

    state: Path
    port: int
    #: The PATH of the nodes, which picks their Ray and their Python.
    path: str
    #: The Redis in which the head keeps its state, if it has GCS fault tolerance.
    redis: str = ""
    _relay: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def token(self) -> str:
        return (self.state / "token").read_text()

    @property
    def connection(self) -> dict[str, Any]:
        """The Airflow connection. The nodes share their home, and so the default job_root."""
        return {"conn_type": "torchx", "host": self.url, "password": self.token, "extra": {"scheduler": "ray"}}

    @property
    def own_disk(self) -> Path:
        """The path at which each node has a disk of its own. A test finds them at `state/head` and `state/worker`."""
        return self.state / "t"

    def api(self, path: str, method: str = "GET", **options: Any) -> httpx.Response:
        headers = {"Authorization": f"Bearer {self.token}"}
        return httpx.request(method, self.url + path, headers=headers, timeout=120, **options)

    def run(self, node: str, *command: object, check: bool = True) -> str:
        """Run a command on "head", "worker" or "client"."""
        return run(SCRIPT, "exec", self.state, node, *command, env={"PATH": self.path}, check=check)

    def stop(self, part: str) -> None:
        """Crash "head" or "worker", or close the way to the "dashboard"."""
        if part != "dashboard":
            run(SCRIPT, "down", self.state, part)
        elif self._relay:
            os.killpg(self._relay.pid, signal.SIGKILL)
            self._relay.wait()
            self._relay = None

    def start(self, part: str) -> None:
        if part != "dashboard":
            run(SCRIPT, "up", self.state, part, env={"PATH": self.path, "CPUS": "4", "RAY_LAB_REDIS": self.redis})
            wait_until(lambda: self._serves(f"ray-{part}"), f"Ray's {part}", timeout=300)
            return
        with wait_until(self._listen, "the relay's port") as listener:
            self._relay = subprocess.Popen(
                [SCRIPT, "exec", self.state, "client", "python3", "-I", LABS / "ray_relay.py", str(listener.fileno())],
                env={"PATH": self.path},
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    @contextmanager
    def stopped(self, part: str) -> Iterator[None]:
        """Take a part down for a while. The head takes the worker with it, and comes back knowing no job."""
        parts = ["head", "worker"] if part == "head" else [part]
        for each in parts:
            self.stop(each)
        try:
            yield
        finally:
            for each in parts:
                self.start(each)

    def _listen(self) -> socket.socket | None:
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", self.port))
        return None

    def _serves(self, host: str) -> bool:
        """Tell whether Ray has just one live node on this host, and that node's agent answers."""
        address = {"ray-head": "10.213.0.2", "ray-worker": "10.213.0.3"}[host]
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            nodes = self.api("/api/v0/nodes").json()["data"]["result"]["result"]
            (node,) = (node for node in nodes if (node["node_ip"], node["state"]) == (address, "ALIVE"))
            return self.api("/api/v0/logs", params={"node_id": node["node_id"], "timeout": 5}).is_success
        return False


def thin_venv(folder: Path) -> Path:
    """An environment with pip that borrows our packages."""
    run(sys.executable, "-m", "virtualenv", "--no-download", "--no-periodic-update", folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    return folder


@contextmanager
def start_ray(venv: Path | None = None, *, fault_tolerant: bool = False) -> Iterator[RayLab]:
    """Start a cluster of one's own, from this Python's Ray or from that of another virtual environment."""
    with state_dir("ray", SCRIPT) as state:
        lab = RayLab(state, free_port(), search_path((venv or thin_venv(state / "venv")) / "bin"))
        run(SCRIPT, "up", state, "client", env={"PATH": lab.path})
        if fault_tolerant:
            lab.redis = "10.213.0.1:6380"
            options = ["--bind", "10.213.0.1", "--port", 6380, "--protected-mode", "no", "--save", "", "--dir", state]
            lab.run("client", "redis-server", *options, "--daemonize", "yes")
        lab.start("dashboard")
        try:
            lab.start("head")
            lab.start("worker")
            yield lab
        finally:
            lab.stop("dashboard")


@pytest.fixture(scope="session")
def ray_lab() -> Iterator[RayLab]:
    """The shared cluster. Leave it as you found it. RAY_VENV names a virtual environment with another Ray."""
    with start_ray(Path(os.environ["RAY_VENV"]) if "RAY_VENV" in os.environ else None) as lab:
        yield lab
