"""Preparing a job's output for logs and the database: masking secrets, and removing control characters."""

from __future__ import annotations

import base64
import json
import re
import sys
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
#: A changed form of a secret that is shorter than this would be found in too much other text.
SHORTEST = 4

_PEM_BOUNDARY = re.compile(r"-+ ?(?:BEGIN|END) [A-Z0-9 ]+-+")
# The password in a URL, the token in a header, and a credential's value in JSON, YAML, INI or a query string.
_CREDENTIAL = re.compile(
    r"""://[^\s/:@]*:([^\s/@]+)@
      | \b(?:Bearer|Basic)[ ](\S+)
      | (?:password|passwd|pwd|secret|token|key|key-data)["']?[ ]*[:=][ ]*(?:"((?:[^"\\]|\\.)*)"|'?([^\s"',;&]+))""",
    re.IGNORECASE | re.VERBOSE,
)

# A key has dozens of lines, and a search for each would slow a flood of output. So among many secrets, a long one is
# only searched for if a sample of the output, one word in every _STRIDE bytes, has a word from the secret's start.
# Every copy of the secret covers a sampled word.
_MANY = 8
_WORD = 8
_STRIDE = 32
_LONG = _STRIDE + _WORD - 1

# PostgreSQL refuses NUL and lone surrogates in JSON.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_CONTROL = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f]")


def storable(text: str) -> str:
    """Replace the characters that the database cannot store."""
    return _UNSTORABLE.sub("\ufffd", text)


def readable(data: bytes) -> str:
    """Decode output, without colour codes and control characters."""
    return _CONTROL.sub("\ufffd", TERMINAL_CODES.sub("", data.decode(errors="replace")))


def last_redraw(line: bytes) -> str:
    """Return a line as it was last drawn: a progress bar goes back to its start with each carriage return."""
    return readable(line).rstrip("\r").rpartition("\r")[2]


def last_line(output: str) -> str:
    """Return the last line that is not blank, which is where a command says why it failed."""
    return output.strip().rpartition("\n")[2]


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
        cut, line_start = len(data), data.rfind(b"\n") + 1
        for secret in self._multiline if line_start == len(data) else self._secrets:
            start = data.find(secret[:1], max(0 if b"\n" in secret else line_start, len(data) - len(secret) + 1))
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


def spellings(secret: str) -> set[str]:
    """Return every text that gives the secret away. Short and common parts of it are left out."""
    stripped = secret.strip()
    values = {stripped if len(stripped) >= SHORTEST else secret, *filter(_is_distinctive, _credentials(secret))}
    lines = {line.strip() for value in values for line in value.splitlines()}
    found = {form for value in values for form in _quoted(value)} | set(filter(_is_distinctive, lines))
    if len(stripped) >= SHORTEST:
        for value in {secret, stripped}:
            found.add(base64.b64encode(value.encode(errors="replace")).decode())
    if stripped.isdecimal() and len(stripped.lstrip("0")) >= SHORTEST:  # As int() leaves it.
        found.add(stripped.lstrip("0"))
    return found - {""}


def _credentials(secret: str) -> Iterator[str]:
    for match in _CREDENTIAL.finditer(secret):
        in_url, in_header, in_quotes, bare = match.groups()
        if in_url:
            yield unquote(in_url)
        yield (in_url or in_header or bare or in_quotes).replace("\\n", "\n").strip()


def _quoted(value: str) -> Iterator[str]:
    """Yield the value as it is, and as JSON, ``repr``, a URL and bash's ``set -x`` write it."""
    data = value.encode(errors="replace")
    yield from (value, quote(data), quote(data, safe=""), quote_plus(data), value.replace("'", "'\\''"))
    for literal in (json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value), repr(data)[1:]):
        yield literal[1:-1]


def _is_distinctive(part: str) -> bool:
    """Return whether a part of a secret is unlikely to be ordinary text, such as ``postgres`` or ``apiVersion: v1``."""
    if len(part) >= 16:
        return not _PEM_BOUNDARY.fullmatch(part)
    is_one_word = len(part) >= 8 and not re.search(r"\s|:$", part)
    return is_one_word and bool(re.search(r"[0-9=+!@#$%^&*]|[a-z][A-Z]", part))
