"""One node of a private Ray cluster. Replica 0 is its head, and runs the command once the others have joined.

Each worker keeps a connection to the head's starter: it learns the head's address, says when it has joined, and leaves
when the connection closes.

Arguments: REPLICA REPLICAS HOST_VARIABLE HEAD_SECONDS WORKER_SECONDS SHOW_GPUS [OPTION...] -- COMMAND...
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import hmac
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from torchx_commands import (
    FILES,
    address_towards,
    endpoint,
    fail,
    is_loopback,
    program,
    runnable,
    split,
    with_sitecustomize,
)

_PR_SET_CHILD_SUBREAPER = 36
_HEAD_PORTS = ("--port", "--dashboard-port", "--ray-client-server-port")
# Left to choose these itself, Ray gives its agents only 15 seconds to start.
_AGENT_PORTS = (
    "--dashboard-agent-listen-port",
    "--dashboard-agent-grpc-port",
    "--runtime-env-agent-port",
    "--metrics-export-port",
)
# Below the ports that the kernel hands out, and those of the supervisors.
_FREE_PORTS = range(10000, 20000)
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG)
_PRIVATE = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",  # It would report that they are disabled.
}
# Ray's own limits would come before ours.
_PATIENT = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "3600",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "3600",
    "RAY_agent_register_timeout_ms": "3600000",
    "RAY_worker_register_timeout_seconds": "600",
}


class Node:
    """Ray's daemons on this replica."""

    def __init__(self, options: dict[str, str]) -> None:
        self.options = options
        self._ray = program("ray", "ray[default]")
        self._folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # It holds sockets, whose paths end at 107 bytes.
        with open(f"{self._folder}/ray_bootstrap_config.yaml", "w") as file:
            file.write("{}")
        self.env = with_sitecustomize({**_PATIENT, **os.environ, **_PRIVATE, "TORCHX_RAY_FOLDER": self._folder})
        self.env.pop("RAY_ADDRESS", None)
        self._starter: subprocess.Popen[bytes] | None = None
        self._claims = contextlib.ExitStack()

    def free_port(self) -> str:
        """Ray binds its ports many seconds later. Until then, a socket named after each keeps other clusters off it."""
        while True:
            port, claim = random.choice(_FREE_PORTS), self._claims.enter_context(socket.socket(socket.AF_UNIX))
            with socket.socket() as probe, contextlib.suppress(OSError):
                if sys.platform == "linux":
                    claim.bind(f"\0torchx-ray-port-{port}")
                probe.bind(("", port))
                if str(port) not in self.options.values():
                    return str(port)

    def start(self, address: str, arguments: list[str], limit: float, limit_name: str) -> None:
        """Return once this node is part of the cluster."""
        self.env["TORCHX_RAY_ADDRESS"] = address
        options = {
            "--node-ip-address": address,
            "--temp-dir": self._folder,
            "--min-worker-port": "0",
            "--max-worker-port": "0",
            **{name: self.free_port() for name in _AGENT_PORTS},
            **self.options,
        }
        command = [self._ray, "start", *arguments, *(f"{name}={value}" for name, value in options.items())]
        with open(f"{self._folder}/start.log", "w+", errors="replace") as log:
            self._starter = subprocess.Popen(command, env=self.env, stdout=log, stderr=log, start_new_session=True)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._starter.wait(limit)
            if self._starter.returncode is None:
                fail(f"Ray did not start in {limit:g} s; raise SlurmRay.{limit_name}", 1)
            if self._starter.returncode:
                log.seek(0)
                fail(log.read().strip() or "ray start failed", 1)

    def stop(self) -> None:
        """End the daemons, and keep their logs. ``ray stop`` would end every cluster on the host."""
        if self._starter:
            with contextlib.suppress(OSError):
                os.killpg(self._starter.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            shutil.copytree(f"{self._folder}/session_latest/logs", f"{FILES}/../ray_logs", dirs_exist_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)


def lead(node: Node, host: str, port: int, workers: int, limits: tuple[float, float], command: list[str]) -> int:
    late = f"Ray's workers did not all join in {limits[1]:g} s; raise SlurmRay.worker_init_wait_time"
    try:
        links = _gather(port, workers, time.monotonic() + limits[1])
    except socket.timeout:
        fail(late, 1)
    # On its own host, the head's name may stand for loopback. The workers know better.
    called = [link.getsockname()[0].replace("::ffff:", "") for link in links]
    address = min(called, key=is_loopback, default=address_towards(host))
    for name in _HEAD_PORTS:
        node.options.setdefault(name, node.free_port())
    head = ["--head", "--disable-usage-stats", "--dashboard-host=127.0.0.1"]
    node.start(address, head, limits[0], "head_init_wait_time")

    deadline = time.monotonic() + limits[1]
    try:
        for link in links:
            link.sendall(f"{address} {node.options['--port']}\n".encode())
        for link in links:
            _until(deadline, link).recv(1)
    except socket.timeout:
        fail(late, 1)

    dashboard = f"http://127.0.0.1:{node.options['--dashboard-port']}"
    print(f"Ray is up on {workers + 1} replicas. Its dashboard is {dashboard} on {socket.gethostname()}", flush=True)
    found_at = {"RAY_ADDRESS": endpoint(address, node.options["--port"]), "RAY_API_SERVER_ADDRESS": dashboard}
    # The supervisor finds the process that is to get the checkpoint signal by the last variable.
    driver = subprocess.Popen(command, env={**node.env, **found_at, "TORCHX_RAY_DRIVER": "1"})
    for number in _SIGNALS:
        signal.signal(number, lambda received, _: driver.send_signal(received))
    return driver.wait()


def follow(node: Node, head: str, port: int, limits: tuple[float, float]) -> int:
    for name in _HEAD_PORTS:
        node.options.pop(name, None)
    # A head that hangs up has ended, and reports why itself.
    with _connect(head, port, sum(limits)) as link, contextlib.suppress(ConnectionError):
        link.sendall(_proof())
        address, _, gcs_port = link.makefile().readline().strip().partition(" ")
        if gcs_port:
            joining = [f"--address={endpoint(address, gcs_port)}"]
            node.start(address_towards(address), joining, limits[1], "worker_init_wait_time")
            for number in _SIGNALS:  # The command may need this node in order to save.
                signal.signal(number, signal.SIG_IGN)
            link.sendall(b"\n")
            link.recv(1)
    return 0


def _gather(port: int, count: int, deadline: float) -> list[socket.socket]:
    """Wait for this many workers to connect, and to show that they know the token."""
    links: list[socket.socket] = []
    dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    with socket.create_server(("", port), family=family, dualstack_ipv6=dual, backlog=4096) as listener:
        while len(links) < count:
            link, _ = _until(deadline, listener).accept()
            with contextlib.suppress(OSError):
                link.settimeout(30)
                if hmac.compare_digest(link.recv(len(_proof())), _proof()):
                    links.append(link)
    return links


def _until(deadline: float, link: socket.socket) -> socket.socket:
    link.settimeout(max(deadline - time.monotonic(), 0.001))
    return link


def _connect(host: str, port: int, limit: float) -> socket.socket:
    deadline = time.monotonic() + limit
    while True:
        try:
            return socket.create_connection((host, port))
        except OSError as error:
            if time.monotonic() > deadline:
                fail(f"Ray's head did not answer at {endpoint(host, port)} in {limit:g} s ({error})", 1)
        time.sleep(0.2)


def _proof() -> bytes:
    return hashlib.sha256(os.environ["RAY_AUTH_TOKEN"].encode()).digest()


@contextlib.contextmanager
def _running(node: Node) -> Iterator[Node]:
    # The daemons stay below us, where the signals that are meant for the command do not reach them.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield node
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        node.stop()


def main() -> int:
    (replica, replicas, host_variable, head_limit, worker_limit, show_gpus, *options), command = split(sys.argv[1:])
    head, port = os.environ.get(host_variable) or "localhost", int(os.environ.get("TORCHX_RANK0_PORT", 29500))
    limits = float(head_limit), float(worker_limit)
    command = runnable(command) if replica == "0" else []
    if show_gpus == "True":
        if shutil.which("nvidia-smi"):
            subprocess.run(["nvidia-smi"])
        else:
            print("nvidia-smi was not found on PATH", flush=True)
    with _running(Node(dict(option.split("=", 1) for option in options))) as node:
        if not command:
            return follow(node, head, port, limits)
        code = lead(node, head, port, int(replicas) - 1, limits, command)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
