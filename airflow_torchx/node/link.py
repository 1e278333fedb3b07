"""The connection between the leader and a supervisor: a line of JSON per message, then its ``size`` raw bytes."""

from __future__ import annotations

import contextlib
import json
import socket
from typing import Any

# The kernel answers keep-alives, so a dead host is noticed in half a minute, and a busy or suspended one never is.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5}


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = bytearray()
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def send(self, topic: str, data: bytes = b"", **fields: Any) -> None:
        """Send a message. A broken connection shows when it is next read."""
        header = json.dumps({"topic": topic, "size": len(data), **fields}).encode()
        with contextlib.suppress(OSError):
            self.socket.sendall(header + b"\n" + data)

    def receive(self) -> list[dict[str, Any]] | None:
        """Read a socket that is ready. Return the complete messages, or None if the peer is gone or talks nonsense."""
        try:
            chunk = self.socket.recv(1 << 18)
            self._buffer += chunk
            return list(iter(self._next_message, None)) if chunk else None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None

    def _next_message(self) -> dict[str, Any] | None:
        start = self._buffer.find(b"\n") + 1
        if not start:
            return None
        message: dict[str, Any] = json.loads(self._buffer[:start])
        end = start + max(0, int(message["size"]))
        if len(self._buffer) < end:
            return None
        message["data"] = bytes(self._buffer[start:end])
        del self._buffer[:end]
        return message
