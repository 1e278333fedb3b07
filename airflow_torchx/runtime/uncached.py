"""Bypassing a shared file system's client cache, which keeps sizes and "no such file" for a minute or so.

NFS asks its server again when a file or a folder is opened. FUSE does so only for a name that is about to be created.
"""

from __future__ import annotations

import contextlib
import errno
import os


def open_current(path: str, flags: int = os.O_RDONLY) -> int:
    """Open the file as the server has it now. ``FileNotFoundError`` means that the server does not have it."""
    _refresh(path)
    try:
        return os.open(path, flags)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE) or not exists(path):
            raise
    return os.open(path, flags)


def exists(path: str) -> bool:
    """Return whether the server has this name now. A fault of the disk is raised, as it does not mean absence."""
    _refresh(path)
    if _lexists(path):
        return True
    parent = os.path.dirname(path)
    if parent in (path, "") or not exists(parent):
        return False
    with contextlib.suppress(PermissionError, NotADirectoryError):
        os.close(os.open(parent, os.O_RDONLY | os.O_DIRECTORY))
    _refresh(path)
    return _lexists(path)


def names(folder: str) -> list[str]:
    """Return the names in a folder, as the server has them now."""
    try:
        return os.listdir(folder)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE) or not exists(folder):
            raise
    return os.listdir(folder)


def _refresh(path: str) -> None:
    # A hard link to a folder is always refused, but only after the kernel has looked the new name up afresh.
    with contextlib.suppress(OSError):
        os.link("/", path)


def _lexists(path: str) -> bool:
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True
