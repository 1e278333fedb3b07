"""A job's bytes made fit to show: no secret, and nothing that a log or a database chokes on."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

MASK = "***"

# PostgreSQL refuses NUL and lone surrogates in JSON.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_CONTROL = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f]")


def storable(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def readable(data: bytes) -> str:
    """Decode output, without colour codes and control characters."""
    return _CONTROL.sub("\ufffd", _TERMINAL_CODES.sub("", data.decode(errors="replace")))


def as_on_a_terminal(line: bytes) -> str:
    """Return a line as it was last drawn: a progress bar goes back to its start with each carriage return."""
    return readable(line).rstrip("\r").rpartition("\r")[2]


def to_bytes(text: str) -> bytes:
    """Encode an argument or a variable, whatever the node's locale."""
    return text.encode(errors="surrogateescape")


class Redactor:
    """Masks secrets, also as JSON and ``repr`` spell them, and when a stream cuts one in two."""

    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {form for secret in secrets for form in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1])}
        self._secrets = sorted((to_bytes(form) for form in spellings if form), key=len, reverse=True)
        self._held = b""

    def text(self, text: str) -> str:
        return self._mask(to_bytes(text)).decode(errors="surrogateescape")

    def feed(self, data: bytes) -> bytes:
        """Return what is safe to write now. Empty ``data`` ends the stream."""
        if not self._secrets:
            return data
        pending = self._held + data
        cut = self._safe_length(pending) if data else len(pending)
        self._held = pending[cut:]
        return self._mask(pending[:cut])

    def _mask(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, MASK.encode())
        return data

    def _safe_length(self, data: bytes) -> int:
        """Return the length that leaves out an unfinished secret at the end, and splits no whole one."""
        cut = len(data)
        for secret in self._secrets:
            start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
            while start >= 0 and not secret.startswith(data[start:]):
                start = data.find(secret[:1], start + 1)
            if start >= 0:
                cut = min(cut, start)
        for secret in self._secrets:
            start = data.find(secret, max(0, cut - len(secret) + 1), cut + len(secret) - 1)
            if start >= 0:
                cut = start
        return cut
