"""Reading and writing small files so that no host sees half of one, also on a disk that is shared or full."""

from __future__ import annotations

import contextlib
import errno
import os

from airflow_torchx.runtime import uncached

#: The errors of a disk or a quota that has no room left.
FULL = (errno.ENOSPC, errno.EDQUOT)


def read(path: str) -> str | None:
    """Return a small file's current text, or None if it is absent. Any other fault is raised."""
    try:
        with open(path, "rb", buffering=0, opener=uncached.open_current) as file:
            return file.read().decode()
    except FileNotFoundError:
        return None


def write(path: str, data: bytes, *, replace: bool = True) -> None:
    """Write a private file whole or not at all.

    Without ``replace``, the first writer wins, also on NFS, and a full disk is met with the file's reserve.
    """
    if replace:
        _write(path, data, replace=True)
    elif not uncached.exists(path):
        write_or_use_reserve(path, data, replace=False)


def reserve_of(path: str) -> str:
    """Return the file that sets room aside for one write of ``path``."""
    return f"{path}.reserve"


def write_or_use_reserve(path: str, data: bytes, *, replace: bool = True) -> None:
    """Write a file. If the disk is full, overwrite the file's reserve and rename that, which takes no new room."""
    try:
        _write(path, data, replace=replace)
    except OSError as error:
        if error.errno not in FULL or not uncached.exists(reserve_of(path)):
            raise
        _write(path, data, replace=replace, reserve=reserve_of(path))


def _write(path: str, data: bytes, *, replace: bool, reserve: str | None = None) -> None:
    temporary = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        if reserve:
            os.rename(reserve, temporary)
        with open(os.open(temporary, os.O_WRONLY | (0 if reserve else os.O_CREAT | os.O_EXCL), 0o600), "wb") as file:
            file.write(data)
            if reserve:
                file.truncate()
        if replace:
            os.replace(temporary, path)
        else:
            _publish_if_first(temporary, path, took_reserve=bool(reserve))
    finally:
        if os.path.lexists(temporary):
            os.unlink(temporary)


def _publish_if_first(temporary: str, path: str, *, took_reserve: bool) -> None:
    with contextlib.suppress(FileExistsError):
        try:
            os.link(temporary, path)
        except FileExistsError:
            raise
        except OSError as error:
            # There are no hard links here, or no room for a name. Of two on a full disk, only one gets the reserve.
            if not (took_reserve and error.errno in FULL):
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            os.replace(temporary, path)
