"""Messages between the worker and the login node: JSON's values and bytes, and nothing that could run when read.

A frame is a header, the value as deflated JSON, and then its bytes as they are. Both ends run this very file.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterator
from typing import Any

#: Starts each frame. What comes between frames is skipped: a profile may leave something behind that prints.
_MARK = b"\xfftx\x00\xfe\x01"
_HEADER = struct.Struct(f"!{len(_MARK)}sIQ")
#: In the JSON, ``{_BYTES: n}`` stands for the next n bytes. No name of a file or a variable can be this key.
_BYTES = "\0"
_LONGEST_JSON, _LONGEST_BYTES = 1 << 29, 1 << 33


def encode(value: object) -> bytes:
    blobs: list[bytes] = []

    def extract_bytes(item: object) -> object:
        if not isinstance(item, bytes):
            raise TypeError(f"a {type(item).__name__} cannot be sent over SSH")
        blobs.append(item)
        return {_BYTES: len(item)}

    text = zlib.compress(json.dumps(value, separators=(",", ":"), default=extract_bytes).encode(), 3)
    return b"".join([_HEADER.pack(_MARK, len(text), sum(map(len, blobs))), text, *blobs])


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        """Yield the values that ``data`` completes. A damaged frame raises ``ValueError``."""
        buffer = self._buffer
        buffer += data
        while True:
            start = buffer.find(_MARK)
            del buffer[: start if start >= 0 else -len(_MARK)]
            if len(buffer) < _HEADER.size:
                return
            _, text_size, bytes_size = _HEADER.unpack_from(buffer)
            if text_size > _LONGEST_JSON or bytes_size > _LONGEST_BYTES:
                raise ValueError(f"a message claims to have {text_size + bytes_size:,} bytes")
            end = _HEADER.size + text_size + bytes_size
            if len(buffer) < end:
                return
            with memoryview(buffer) as view:
                value = _decode(view, _HEADER.size + text_size, end)
            del buffer[:end]
            yield value


def _decode(frame: memoryview, position: int, end: int) -> Any:
    def restore_bytes(item: dict[str, Any]) -> Any:
        nonlocal position
        if _BYTES not in item:
            return item
        start, position = position, position + item[_BYTES]
        return bytes(frame[start:position])

    try:
        text = zlib.decompressobj().decompress(bytes(frame[_HEADER.size : position]), _LONGEST_JSON)
        value = json.loads(text, object_hook=restore_bytes)
    except (zlib.error, TypeError, RecursionError) as error:
        raise ValueError(f"a message is damaged ({error})") from None
    if position != end:
        raise ValueError("a message is damaged (its lengths do not add up)")
    return value
