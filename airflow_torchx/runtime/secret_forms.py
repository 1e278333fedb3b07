"""The ways in which a program may print a secret: stripped, quoted, encoded, or one part of it alone."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus, unquote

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
