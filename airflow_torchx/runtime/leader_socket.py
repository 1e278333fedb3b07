"""The connection between the leader and a supervisor: a line of JSON per message, then its ``size`` raw bytes."""

from __future__ import annotations

import contextlib
import json
import socket
import struct
import sys
import time
from typing import Any

# The kernel sends and answers keep-alives, so a peer that is busy or suspended is never taken for lost.
_KEEP_ALIVE = 5
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": _KEEP_ALIVE, "TCP_KEEPINTVL": _KEEP_ALIVE}
#: Of Linux's ``struct tcp_info``, the state and the count of segments received, keep-alives included.
_TCP_INFO = struct.Struct("B139xI")
_TCP_CLOSE = 7


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = bytearray()
        self._timeout: float | None = None
        self._segments, self._received_at, self._lost = 0, 0.0, False
        connection.settimeout(None)
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def expire_after(self, timeout: float) -> None:
        """Count the link as lost after this many seconds of silence. A link within one host is never lost."""
        with contextlib.suppress(OSError):
            peer = self.socket.getpeername()[0]
            if sys.platform == "linux" and peer != self.socket.getsockname()[0]:
                # The kernel's own limit starts afresh with each message, so it only serves as a last resort.
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2 * timeout + 300) * 1000)
                self._timeout, self._received_at = timeout + _KEEP_ALIVE, time.monotonic()

    def is_lost(self) -> bool:
        """Return whether the other host has been silent for too long, or has aborted the link. Call it every second."""
        if sys.platform == "linux" and self._timeout and not self._lost:
            with contextlib.suppress(OSError, struct.error):
                info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                state, segments = _TCP_INFO.unpack(info)
                if segments != self._segments:
                    self._segments, self._received_at = segments, time.monotonic()
                self._lost = state == _TCP_CLOSE or time.monotonic() > self._received_at + self._timeout
        return self._lost

    @property
    def is_remote(self) -> bool:
        return self._timeout is not None

    def is_silent(self) -> bool:
        """Return whether the other host has missed a keep-alive, as of the last call of ``is_lost``."""
        return self.is_remote and time.monotonic() > self._received_at + 2 * _KEEP_ALIVE

    def close(self) -> None:
        """Close the link. A lost one is aborted, so that the peer learns of it as soon as it gets through again."""
        if self._lost:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

    def send(self, topic: str, data: bytes = b"", **fields: Any) -> None:
        """Send a message, unless the link is lost. A broken connection shows when it is next read."""
        header = json.dumps({"topic": topic, "size": len(data), **fields}).encode()
        if not self._lost:
            with contextlib.suppress(OSError):
                self.socket.sendall(header + b"\n" + data)

    def receive(self) -> list[dict[str, Any]] | None:
        """Read a ready socket. Return the complete messages, or None if the peer is gone or a message is malformed."""
        try:
            chunk = self.socket.recv(1 << 18)
            self._buffer += chunk
            return list(iter(self._next_message, None)) if chunk else None
        except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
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
