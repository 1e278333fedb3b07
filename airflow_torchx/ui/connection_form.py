"""Makes the Test button work for a connection with no port. Every request passes here, so it imports nothing heavy.

Airflow 3.3's page sends a missing port as 0. Its server takes that for another address, and refuses to test it.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ROUTE = "/api/v2/connections/test"


class MissingPortMiddleware:
    """Leaves port 0 out of a request to test a ``torchx`` connection, so that the saved port counts."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_whole() -> Message:
            message = await receive()
            parts = [message.get("body", b"")]
            while message.get("more_body"):
                message = await receive()
                parts.append(message.get("body", b""))
            return {**message, "body": without_port_zero(b"".join(parts))}

        is_test = scope.get("method") == "POST" and scope["path"].endswith(_ROUTE)
        await self._app(scope, receive_whole if is_test else receive, send)


def without_port_zero(body: bytes) -> bytes:
    with suppress(ValueError, RecursionError):  # Airflow answers a bad request itself.
        fields = json.loads(body)
        if isinstance(fields, dict) and fields.get("conn_type") == "torchx" and fields.pop("port", None) == 0:
            return json.dumps(fields).encode()
    return body
