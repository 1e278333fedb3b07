"""One node of a private Ray cluster. Replica 0 is its head, and runs the command once the others have joined.

Each worker keeps a connection to this program on the head. Over it, the worker gets the head's address and reports that
it has joined. It exits when the connection closes.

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

from torchx_commands import (
    FILES,
    address_towards,
    endpoint,
    fail,
    find_program,
    is_loopback,
    runnable,
    split_arguments,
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
_PRIVACY = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",  # It would report that they are disabled.
}
# Ray's own limits would come before ours.
_LONG_TIMEOUTS = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "3600",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "3600",
    "RAY_agent_register_timeout_ms": "3600000",
    "RAY_worker_register_timeout_seconds": "600",
}


class Node:
    """Ray's daemons on this replica."""

    def __init__(self, options: dict[str, str]) -> None:
        self.options = options
        self._ray = find_program("ray", "ray[default]")
        self._folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # It holds sockets, whose paths end at 107 bytes.
        with open(f"{self._folder}/ray_bootstrap_config.yaml", "w") as file:
            file.write("{}")
        self.env = with_sitecustomize({**_LONG_TIMEOUTS, **os.environ, **_PRIVACY, "TORCHX_RAY_FOLDER": self._folder})
        self.env.pop("RAY_ADDRESS", None)
        self._ray_start: subprocess.Popen[bytes] | None = None
        self._reservations = contextlib.ExitStack()

    def free_port(self) -> str:
        """Return a free port. Ray binds it much later, so a socket named after it keeps our other clusters off it."""
        while True:
            port = random.choice(_FREE_PORTS)
            reservation = self._reservations.enter_context(socket.socket(socket.AF_UNIX))
            with socket.socket() as probe, contextlib.suppress(OSError):
                if sys.platform == "linux":
                    reservation.bind(f"\0torchx-ray-port-{port}")
                probe.bind(("", port))
                if str(port) not in self.options.values():
                    return str(port)

    def start(self, address: str, arguments: list[str], limit: float, limit_name: str) -> None:
        """Run ``ray start``, and return once this node is part of the cluster."""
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
            self._ray_start = subprocess.Popen(command, env=self.env, stdout=log, stderr=log, start_new_session=True)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._ray_start.wait(limit)
            if self._ray_start.returncode is None:
                fail(f"Ray did not start in {limit:g} s; raise SlurmRay.{limit_name}", 1)
            if self._ray_start.returncode:
                log.seek(0)
                fail(log.read().strip() or "ray start failed", 1)

    def stop(self) -> None:
        """End the daemons, and keep their logs. ``ray stop`` would end every cluster on the host."""
        if self._ray_start:
            with contextlib.suppress(OSError):
                os.killpg(self._ray_start.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            shutil.copytree(f"{self._folder}/session_latest/logs", f"{FILES}/../ray_logs", dirs_exist_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)


def run_head(node: Node, host: str, port: int, workers: int, limits: tuple[float, float], command: list[str]) -> int:
    """Start the head, wait for the workers, and run the command. Return its exit code."""
    connections = _accept_workers(port, workers, time.monotonic() + limits[1])
    # On its own host, the head's name may resolve to loopback. So prefer the address that the workers connected to.
    reached_at = [connection.getsockname()[0].replace("::ffff:", "") for connection in connections]
    address = min(reached_at, key=is_loopback, default=address_towards(host))
    for name in _HEAD_PORTS:
        node.options.setdefault(name, node.free_port())
    head = ["--head", "--disable-usage-stats", "--dashboard-host=127.0.0.1"]
    node.start(address, head, limits[0], "head_init_wait_time")

    deadline = time.monotonic() + limits[1]
    for connection in connections:
        connection.sendall(f"{address} {node.options['--port']}\n".encode())
    for connection in connections:
        _with_deadline(deadline, connection).recv(1)

    dashboard = f"http://127.0.0.1:{node.options['--dashboard-port']}"
    print(f"Ray is up on {workers + 1} replicas. Its dashboard is {dashboard} on {socket.gethostname()}", flush=True)
    found_at = {"RAY_ADDRESS": endpoint(address, node.options["--port"]), "RAY_API_SERVER_ADDRESS": dashboard}
    # The supervisor finds the process that is to get the checkpoint signal by the last variable.
    driver = subprocess.Popen(command, env={**node.env, **found_at, "TORCHX_RAY_DRIVER": "1"})
    for number in _SIGNALS:
        signal.signal(number, lambda received, _: driver.send_signal(received))
    return driver.wait()


def run_worker(node: Node, head: str, port: int, limits: tuple[float, float]) -> int:
    """Join the head, and wait until it closes the connection."""
    for name in _HEAD_PORTS:
        node.options.pop(name, None)
    # A head that hangs up has ended, and reports why itself.
    with _connect(head, port, sum(limits)) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(_token_digest())
        address, _, gcs_port = connection.makefile().readline().strip().partition(" ")
        if gcs_port:
            joining = [f"--address={endpoint(address, gcs_port)}"]
            node.start(address_towards(address), joining, limits[1], "worker_init_wait_time")
            for number in _SIGNALS:  # The command may need this node in order to save.
                signal.signal(number, signal.SIG_IGN)
            connection.sendall(b"\n")
            connection.recv(1)
    return 0


def _accept_workers(port: int, count: int, deadline: float) -> list[socket.socket]:
    """Wait for this many workers to connect, and to show that they know the token."""
    connections: list[socket.socket] = []
    dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    with socket.create_server(("", port), family=family, dualstack_ipv6=dual, backlog=4096) as listener:
        while len(connections) < count:
            connection, _ = _with_deadline(deadline, listener).accept()
            with contextlib.suppress(OSError):
                connection.settimeout(30)
                if hmac.compare_digest(connection.recv(len(_token_digest())), _token_digest()):
                    connections.append(connection)
    return connections


def _with_deadline(deadline: float, connection: socket.socket) -> socket.socket:
    connection.settimeout(max(deadline - time.monotonic(), 0.001))
    return connection


def _connect(host: str, port: int, limit: float) -> socket.socket:
    deadline = time.monotonic() + limit
    while True:
        try:
            return socket.create_connection((host, port))
        except OSError as error:
            if time.monotonic() > deadline:
                fail(f"Ray's head did not answer at {endpoint(host, port)} in {limit:g} s ({error})", 1)
        time.sleep(0.2)


def _token_digest() -> bytes:
    return hashlib.sha256(os.environ["RAY_AUTH_TOKEN"].encode()).digest()


def main() -> int:
    arguments, command = split_arguments(sys.argv[1:])
    replica, replicas, host_variable, head_limit, worker_limit, show_gpus, *options = arguments
    head, port = os.environ.get(host_variable) or "localhost", int(os.environ.get("TORCHX_RANK0_PORT", 29500))
    limits = float(head_limit), float(worker_limit)
    command = runnable(command) if replica == "0" else []
    if show_gpus == "True":
        if shutil.which("nvidia-smi"):
            subprocess.run(["nvidia-smi"])
        else:
            print("nvidia-smi was not found on PATH", flush=True)
    node = Node(dict(option.split("=", 1) for option in options))
    # The daemons stay below us, where the signals that are meant for the command do not reach them.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if not command:
            return run_worker(node, head, port, limits)
        code = run_head(node, head, port, int(replicas) - 1, limits, command)
    except socket.timeout:
        fail(f"Ray's workers did not all join in {limits[1]:g} s; raise SlurmRay.worker_init_wait_time", 1)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        node.stop()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
