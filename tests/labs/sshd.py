"""Login nodes: OpenSSH's server on loopback with accounts of its own, and a relay that counts and cuts."""

from __future__ import annotations

import math
import os
import select
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_torchx.models.cluster import Endpoint
from tests.labs import free_port, run, state_dir, wait_until

PASSWORD = "correct horse"
#: Each account's login shell. All have the uid of `nobody`, so each is an ordinary user.
SHELLS = {"bash": "/bin/bash", "dash": "/bin/dash", "tcsh": "/usr/bin/tcsh", "locked": "/usr/sbin/nologin"}
NOBODY = 65534
# The accounts are laid over the machine's for this server alone. sshd insists on /run/sshd.
_START = """
mount --bind "$1/passwd" /etc/passwd; mount --bind "$1/shadow" /etc/shadow
mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/sshd
exec "$2" -D -E "$1/log" -f "$1/sshd_config"
"""


@dataclass(frozen=True)
class Sshd:
    state: Path
    port: int

    def home(self, login: str) -> Path:
        return self.state / "home" / login

    def text(self, name: str) -> str:
        """One of host_key.pub, user_key, user_key.pub, other_key, other_key.pub, known_hosts and log."""
        return (self.state / name).read_text()

    def endpoint(self, login: str = "bash", port: int | None = None) -> Endpoint:
        keys = {"key_file": str(self.state / "user_key"), "known_hosts": str(self.state / "known_hosts")}
        return Endpoint("127.0.0.1", port or self.port, login, extra={**keys, "conn_timeout": 120})

    @property
    def logins(self) -> int:
        return self.text("log").count("Accepted ")


@contextmanager
def start_sshd() -> Iterator[Sshd]:
    with state_dir("sshd") as state:
        lab = Sshd(state, free_port())
        for name in ("host_key", "user_key", "other_key", "authority"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", state / name)
        shutil.copy(state / "user_key.pub", state / "authorized_keys")
        (state / "known_hosts").write_text(f"127.0.0.1 {lab.text('host_key.pub')}")
        hashed = run("openssl", "passwd", "-6", PASSWORD).strip()
        accounts = [f"{name}:x:{NOBODY}:{NOBODY}::{lab.home(name)}:{shell}\n" for name, shell in SHELLS.items()]
        (state / "passwd").write_text("".join(accounts) + "sshd:x:65533:65533::/run/sshd:/usr/sbin/nologin\n")
        (state / "shadow").write_text("".join(f"{name}:{hashed}:20000::::::\n" for name in SHELLS))
        for name in SHELLS:
            lab.home(name).mkdir(parents=True)
            os.chown(lab.home(name), NOBODY, NOBODY)
        (state / "banner").write_text("Authorised use only.\n")
        (state / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{lab.port}\nHostKey {state}/host_key\nBanner {state}/banner\nPidFile none\n"
            f"AuthorizedKeysFile {state}/authorized_keys\nPermitOpen 127.0.0.1:*\nStrictModes no\n"
            f"TrustedUserCAKeys {state}/authority.pub\n"
            f"SetEnv SLURM_CONF={os.devnull} PATH={state}/bin:/usr/bin:/bin\n"
        )
        sshd = shutil.which("sshd", path="/usr/sbin:/usr/bin")
        command = ["setpriv", "--pdeathsig", "TERM", "unshare", "--mount", "sh", "-ec", _START, "sh", state, sshd]
        with subprocess.Popen(command) as server:
            try:
                wait_until(lambda: (state / "log").exists() and "listening" in lab.text("log"), "sshd")
                yield lab
            finally:
                server.terminate()


class Relay:
    """The network between a worker and a loopback port. It counts what passes, and can be cut or go silent."""

    def __init__(self, target: int) -> None:
        self.sent = self.received = 0
        #: How often the server spoke after the client had.
        self.round_trips = 0
        self.connections = 0
        #: While it is down, connections are dropped. While it is silent, they stay open and carry nothing.
        self.down = self.silent = False
        #: Once this many bytes have been received in all, the connection is cut, once.
        self.cut_after = math.inf
        self._target = target
        self._sockets: list[socket.socket] = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Relay:
        return self

    def __exit__(self, *_: object) -> None:
        self._sockets.append(self._listener)
        self.cut()
        self._listener.close()

    def cut(self) -> None:
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1], daemon=True).start()

    def _carry(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target)) as server:
            self._sockets += [client, server]
            self.connections += 1
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            last = server
            while not self.down:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 14)):
                    return
                if self.received > self.cut_after:
                    self.cut_after = math.inf
                    return
                if self.silent:
                    continue
                if source is client:
                    self.sent += len(data)
                else:
                    self.received += len(data)
                    self.round_trips += last is client
                last = source
                (server if source is client else client).sendall(data)
