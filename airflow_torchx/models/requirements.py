"""A job's ``requirements``, as the cluster gets them."""

import functools
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path


@dataclass(frozen=True)
class Requirements:
    #: Hexadecimal. Jobs with the same one share an environment.
    digest: str
    #: The file to install, which is among ``files``.
    file: str
    #: Texts by relative path. Their URLs may hold credentials.
    files: Mapping[str, str] = field(repr=False)
    #: Whether they name packages or folders in the workspace, which the build then needs.
    uses_workspace: bool = False
    #: The interpreter to make the environment from, if not the default.
    python: str | None = None


@functools.cache
def uv_digest() -> str:
    """Return a hexadecimal name for the worker's uv, which is sent to the cluster."""
    from importlib.metadata import version

    return sha256(f"{version('uv')} {sys.platform} {platform.machine()}".encode()).hexdigest()[:20]


def uv_program() -> bytes:
    from uv import find_uv_bin

    return Path(find_uv_bin()).read_bytes()
