"""Preparing a job's output for logs and the database: masking secrets, and removing control characters."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

from airflow_torchx.runtime.secret_forms import spellings

MASK = "***"

# A key has dozens of lines, and a search for each would slow a flood of output. So among many secrets, a long one is
# only searched for if a sample of the output, one word in every _STRIDE bytes, has a word from the secret's start.
# Every copy of the secret covers a sampled word.
_MANY = 8
_WORD = 8
_STRIDE = 32
_LONG = _STRIDE + _WORD - 1

# PostgreSQL refuses NUL and lone surrogates in JSON.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_CONTROL = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f]")


def storable(text: str) -> str:
    """Replace the characters that the database cannot store."""
    return _UNSTORABLE.sub("\ufffd", text)


def readable(data: bytes) -> str:
    """Decode output, without colour codes and control characters."""
    return _CONTROL.sub("\ufffd", _TERMINAL_CODES.sub("", data.decode(errors="replace")))


def last_redraw(line: bytes) -> str:
    """Return a line as it was last drawn: a progress bar goes back to its start with each carriage return."""
    return readable(line).rstrip("\r").rpartition("\r")[2]


def to_bytes(text: str) -> bytes:
    """Encode an argument or a variable, whatever the node's locale."""
    return text.encode(errors="surrogateescape")


class Redactor:
    """Masks secrets in all their ``spellings``, also when a stream cuts one in two."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {to_bytes(form) for secret in secrets for form in spellings(secret)}
        self._secrets = sorted(forms, key=lambda form: (-len(form), form))
        self._always = [secret for secret in self._secrets if len(secret) < _LONG or len(forms) < _MANY]
        self._long_by_word: dict[int, set[bytes]] = {}
        for secret in forms.difference(self._always):
            for start in range(_STRIDE):
                word = int.from_bytes(secret[start : start + _WORD], sys.byteorder)
                self._long_by_word.setdefault(word, set()).add(secret)
        self._multiline = [secret for secret in self._secrets if b"\n" in secret]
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
        for secret in (*self._long_candidates(data), *self._always):
            data = data.replace(secret, MASK.encode())
        return data

    def _long_candidates(self, data: bytes) -> list[bytes]:
        """Return the long secrets that may be in the data, the longest first."""
        if not self._long_by_word:
            return []
        words = memoryview(data)[: len(data) - len(data) % _WORD].cast("Q")[:: _STRIDE // _WORD]
        found = {secret for word in self._long_by_word.keys() & words.tolist() for secret in self._long_by_word[word]}
        return [secret for secret in self._secrets if secret in found] if found else []

    def _safe_length(self, data: bytes) -> int:
        """Return the length that leaves out an unfinished secret at the end, and splits no whole one."""
        cut, last_line = len(data), data.rfind(b"\n") + 1
        for secret in self._multiline if last_line == len(data) else self._secrets:
            start = data.find(secret[:1], max(0 if b"\n" in secret else last_line, len(data) - len(secret) + 1))
            while start >= 0 and not secret.startswith(data[start:]):
                start = data.find(secret[:1], start + 1)
            if start >= 0:
                cut = min(cut, start)
        before = len(data)
        while cut < before:  # Moving the cut out of one secret can move it into another.
            before = cut
            for secret in self._secrets:
                start = data.find(secret, max(0, cut - len(secret) + 1), cut + len(secret) - 1)
                if start >= 0:
                    cut = start
        return cut
