"""A snapshot of a folder, named by its content."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Snapshot:
    #: Hexadecimal. It changes with any name, run bit or content, and with nothing else.
    digest: str
    #: Packs the folder as a .tar.gz. Only called when the cluster lacks this digest.
    archive: Callable[[], bytes]
