"""The leader's TCP port. It is open only while supervisors join, and parses nothing from a peer without the token."""

from __future__ import annotations

import contextlib
import functools
import hmac
import socket
from collections.abc import Callable

from airflow_torchx.runtime.allocation import LOOPBACK
from airflow_torchx.runtime.loop import Loop

#: Connections that may wait to send the token. One more drops the oldest, and a supervisor that is dropped calls again.
MAX_WAITING = 64
_BACKLOG = 4096


class Listener:
    """Accepts connections, and passes on those whose first bytes are the token."""

    def __init__(self, loop: Loop, server: socket.socket, token: str, admit: Callable[[socket.socket], None]) -> None:
        self._loop, self._server, self._token, self._admit = loop, server, token.encode(), admit
        self._waiting: dict[socket.socket, bytes] = {}
        self.port: int = server.getsockname()[1]
        server.setblocking(False)
        loop.watch(server.fileno(), self._accept)

    def close(self) -> None:
        for connection in list(self._waiting):
            self._release(connection).close()
        self._loop.forget(self._server.fileno())
        self._server.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._server.accept()
            connection.setblocking(False)
            self._loop.watch(connection.fileno(), functools.partial(self._read, connection))
            self._waiting[connection] = b""
        if len(self._waiting) > MAX_WAITING:
            self._release(next(iter(self._waiting))).close()

    def _read(self, connection: socket.socket) -> None:
        try:
            chunk = connection.recv(len(self._token) - len(self._waiting[connection]))
        except OSError:
            chunk = b""
        received = self._waiting[connection] = self._waiting[connection] + chunk
        if hmac.compare_digest(received, self._token):
            self._admit(self._release(connection))
        elif not chunk or len(received) == len(self._token):  # To hang up at the first wrong byte would give it away.
            self._release(connection).close()

    def _release(self, connection: socket.socket) -> socket.socket:
        self._loop.forget(connection.fileno())
        del self._waiting[connection]
        return connection


def open_port(addresses: list[str], port: int) -> socket.socket:
    """Listen on every interface, or only on loopback if that is the leader's one address."""
    if addresses == [LOOPBACK]:
        return socket.create_server((LOOPBACK, 0), backlog=_BACKLOG)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG)
    return socket.create_server(("", port), backlog=_BACKLOG)
