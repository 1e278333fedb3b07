"""The cluster's side of copying inputs and outputs. Each function is one round trip, for any number of files."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import TypedDict

from airflow_torchx.runtime import remote_ops, uncached


class File(TypedDict):
    #: Its path with all links resolved.
    path: str
    size: int
    modified: int


class Listing(TypedDict):
    #: Where the file or the folder is.
    path: str
    #: By their paths within the folder. A single file has the name "". It is empty if there is no such path.
    files: dict[str, File]
    #: Why it cannot be copied.
    problem: str | None


def list_files(bases: list[str], path: str, is_private: bool) -> Listing:
    """List the file or folder at ``path`` within a base. No link may lead out of the base, or out of that folder.

    :param bases: The base is the first of these folders that exists.
    :param is_private: Whether the base is a folder that we made for the task. A link in its place is not followed.
    """
    base = next(filter(uncached.exists, map(remote_ops.expand, bases)), remote_ops.expand(bases[-1]))
    named = os.path.normpath(os.path.join(base, path))
    if not uncached.exists(named):
        return Listing(path=named, files={}, problem=None)
    parent, name = os.path.split(base)
    bound = os.path.join(os.path.realpath(parent), name) if is_private else os.path.realpath(base)
    try:
        root = _inside(named, bound)
        return Listing(path=named, files={name: _describe(file) for name, file in walk(root, root)}, problem=None)
    except (ValueError, PermissionError, FileNotFoundError) as error:
        return Listing(path=named, files={}, problem=str(error))


def walk(path: str, bound: str, name: str = "", trail: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yield the name and the real path of each file at a real path. A link out of ``bound`` is a ``ValueError``."""
    if os.path.isfile(path):
        yield name, path
    elif os.path.isdir(path) and path not in trail:  # Sockets, pipes and circular links hold no data.
        for child in sorted(uncached.names(path)):
            entry = os.path.join(path, child)
            real = _inside(entry, bound) if os.path.islink(entry) else entry
            yield from walk(real, bound, os.path.join(name, child), (*trail, path))


def read_pieces(pieces: list[tuple[File, int, int]]) -> list[bytes | None]:
    """Read each (file, offset, length). A file that is no longer as it was listed gives None."""
    chunks: list[bytes | None] = []
    for listed, offset, length in pieces:
        try:
            with _opened(listed["path"]) as (descriptor, file):
                chunks.append(os.pread(descriptor, length, offset) if file == listed else None)
        except FileNotFoundError:
            chunks.append(None)
    return chunks


def missing_files(folder: str, sizes: dict[str, int]) -> list[str]:
    """Return the files that a stored input lacks. A job, or the site's purge of old files, may have removed some."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    os.utime(folder)  # So that a clean-up sees it as in use.

    def size_of(path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError), _opened(path) as (_, file):
            return file["size"]
        return None

    return [path for path, size in sizes.items() if size_of(path) != size]


def write_pieces(draft: str, pieces: list[tuple[str, int, bytes, bool]]) -> None:
    """Write each (path, offset, data, is last). A file gets its name once it is whole. This is safe to repeat.

    :param draft: The start of the names under which files grow.
    """
    import hashlib

    for path, offset, data, is_last in pieces:
        part = draft + hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
        if offset and is_last and not os.path.exists(part) and os.path.exists(path):
            continue  # This call was made before, and its answer was lost.
        with open(part, "r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)
            file.truncate()
        if is_last:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(part, path)
            os.chmod(path, 0o444)  # Other jobs share it.


def remove_drafts(draft: str) -> None:
    """Delete the files that ``write_pieces`` has not finished."""
    folder, start = os.path.split(draft)
    remote_ops.remove([f"{folder}/{name}" for name in uncached.names(folder) if name.startswith(start)])


def _inside(path: str, bound: str) -> str:
    real = os.path.realpath(path)
    if os.path.commonpath([real, bound]) != bound:
        raise ValueError(f"{path} is a link that leads out of {bound}; put a copy in its place, or remove it")
    if not uncached.exists(real):
        raise ValueError(f"{path} is a link that leads nowhere; remove it")
    return real


def _describe(path: str) -> File:
    with _opened(path) as (_, file):
        return file


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[int, File]]:
    """Open a regular file. Only then does a shared file system tell its current size."""
    descriptor = uncached.open_current(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
        yield descriptor, File(path=path, size=status.st_size, modified=status.st_mtime_ns)
    finally:
        os.close(descriptor)
