"""The leader's TCP port, and its connections to its supervisors, by slot."""

from __future__ import annotations

import contextlib
import functools
import hmac
import resource
import socket
from collections.abc import Callable
from typing import Any

from airflow_torchx.runtime import record
from airflow_torchx.runtime.allocation import LOOPBACK, Allocation
from airflow_torchx.runtime.event_loop import Loop
from airflow_torchx.runtime.leader_socket import Link
from airflow_torchx.runtime.replica_group import ReplicaGroup

#: Descriptors that the leader needs besides those for each slot's link and relayed output.
_OWN_FILES = 256
#: Connections that may wait to send the token. One more drops the oldest, and a supervisor that is dropped calls again.
MAX_WAITING = 64
_BACKLOG = 4096


class Connections:
    """Reports supervisors to the group as they join and hang up, and passes their messages to ``on_message``."""

    def __init__(
        self, loop: Loop, allocation: Allocation, group: ReplicaGroup, on_message: Callable[[int, dict[str, Any]], None]
    ) -> None:
        self._loop, self._allocation, self._group, self._on_message = loop, allocation, group, on_message
        self._links: dict[int, Link] = {}
        self._slots: dict[Link, int] = {}
        #: When each slot whose link was lost can be given up. By then, its supervisor has killed its program.
        self._cut_off: dict[int, float] = {}
        self.last_message_at = 0.0

    def listen(self, node_timeout: float, run: int) -> int:
        """Open the leader's port and return its number. Each supervisor is told both arguments."""
        server = _open_port(self._allocation.addresses(), self._allocation.plan["leader_port"])
        welcome = functools.partial(self._welcome, node_timeout, run)
        self._listener = _Listener(self._loop, server, self._allocation.plan["token"], welcome)
        return int(server.getsockname()[1])

    def raise_file_limit(self) -> None:
        """Allow this process enough descriptors for all its links."""
        needed = len(self._group.slots) * (1 + len(record.STREAMS) * self._allocation.plan["relay"]) + _OWN_FILES
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < needed:  # No limit is -1.
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard) if hard >= 0 else needed, hard))

    def send(self, slot: int, topic: str, **fields: Any) -> None:
        if slot in self._links:
            self._links[slot].send(topic, **fields)

    def take_dead_slots(self) -> list[int]:
        """Return the slots whose hosts were silent for too long, once their programs are dead. Call it every second."""
        for slot, link in list(self._links.items()):
            if link.is_lost():
                self._hang_up(link)
                self._cut_off[slot] = self._loop.now + record.FENCE_SECONDS
        dead = [slot for slot, dead_at in self._cut_off.items() if self._loop.now >= dead_at]
        for slot in dead:
            del self._cut_off[slot]
        return dead

    def silent_host(self) -> str | None:
        """Return a host that has stopped answering, and is not given up yet."""
        slots = [*self._cut_off, *(slot for slot, link in self._links.items() if link.is_silent())]
        return self._group.slots[slots[0]].host if slots else None

    def reaches_another_host(self) -> bool:
        return any(link.is_remote for link in self._links.values())

    def close(self) -> None:
        """Hang up on the supervisors, which then exit."""
        for link in list(self._links.values()):
            self._hang_up(link)

    def _welcome(self, node_timeout: float, run: int, connection: socket.socket) -> None:
        link = Link(connection)
        link.expire_after(node_timeout)
        link.send("welcome", node_timeout=node_timeout, run=run)
        self._loop.watch(connection.fileno(), functools.partial(self._receive, link))

    def _receive(self, link: Link) -> None:
        messages = link.receive()
        is_helper = link in self._slots and self._group.slots[self._slots[link]].role["helper"]
        for message in messages or ():
            if message["topic"] != "usage" and not is_helper:  # Both go on while the training hangs.
                self.last_message_at = self._loop.now
            if link in self._slots:
                self._on_message(self._slots[link], message)
            elif not self._admit(link, message):
                messages = None
                break
        if messages is None:
            self._hang_up(link)
            if link in self._slots:
                self._group.slot_lost(self._slots[link])

    def _admit(self, link: Link, hello: dict[str, Any]) -> bool:
        slot, host = hello["slot"], hello["host"]
        if self._group.slots[slot].host or self._group.ended:
            return False
        self._links[slot], self._slots[link] = link, slot
        self._group.joined(slot, host, self._allocation.peer_address(host, hello["address"]), hello["port"])
        if self._group.started:
            self._listener.close()
        return True

    def _hang_up(self, link: Link) -> None:
        self._loop.forget(link.socket.fileno())
        link.close()
        self._links.pop(self._slots.get(link, -1), None)


class _Listener:
    """Accepts connections while supervisors join. It parses nothing from a peer that has not sent the token."""

    def __init__(self, loop: Loop, server: socket.socket, token: str, admit: Callable[[socket.socket], None]) -> None:
        self._loop, self._server, self._token, self._admit = loop, server, token.encode(), admit
        self._waiting: dict[socket.socket, bytes] = {}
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


def _open_port(addresses: list[str], port: int) -> socket.socket:
    """Listen on every interface, or only on loopback if that is the leader's one address."""
    if addresses == [LOOPBACK]:
        return socket.create_server((LOOPBACK, 0), backlog=_BACKLOG)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG)
    return socket.create_server(("", port), backlog=_BACKLOG)
