"""Takes a snapshot of a folder, which is named by its content."""

import gzip
import heapq
import io
import os
import shutil
import stat
import tarfile
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import limits
from airflow_torchx.models.ignore_files import Ignored

# Any fixed date keeps time out of the digest. Tools that make zip files refuse one before 1980.
_MTIME = 946_684_800
_REMEDY = "list what the job does not need in .torchxignore"


@dataclass(frozen=True)
class Snapshot:
    #: Hexadecimal. It changes with any name, run bit or content, and with nothing else.
    digest: str
    #: Packs the folder as a .tar.gz. Only called when the cluster lacks this digest.
    archive: Callable[[], bytes]
    #: Where it was taken.
    folder: Path | None = None


class _Entry(NamedTuple):
    name: str
    path: str
    kind: bytes
    size: int = 0
    link: str = ""


def snapshot(folder: Path) -> Snapshot:
    """Copy the folder as it is now, so that later edits change neither the digest nor the archive."""
    if not os.path.isdir(folder):
        why = "is a file; name its folder" if os.path.exists(folder) else "does not exist; name a folder on the worker"
        raise InvalidJob(f"workspace={str(folder)!r} {why}")
    copy = tempfile.SpooledTemporaryFile(max_size=16 * limits.MIB)  # noqa: SIM115 - it lives as long as the snapshot.

    def archive() -> bytes:
        packed = io.BytesIO()
        copy.seek(0)
        with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=3, mtime=0) as compressed:
            shutil.copyfileobj(copy, compressed)
        return packed.getvalue()

    weakref.finalize(archive, copy.close)
    root = os.path.realpath(folder)
    try:
        entries = list(islice(_walk(root, "", Ignored.above(Path(root)), (root,)), limits.WORKSPACE_FILES + 1))
        _check_size(folder, entries)
        _pack(entries, copy)
    except PermissionError as error:
        raise InvalidJob(f"workspace={str(folder)!r} holds {error.filename}, which is unreadable; {_REMEDY}") from None
    digest = sha256()
    copy.seek(0)
    while block := copy.read(limits.MIB):
        digest.update(block)
    return Snapshot(digest.hexdigest(), archive, folder)


def _walk(folder: str, prefix: str, ignored: Ignored, trail: tuple[str, ...]) -> Iterator[_Entry]:
    """Yield what a real folder holds, in order. ``trail`` has the folders that led here, the workspace first."""
    ignored = ignored.entering(Path(folder), prefix)
    for base in sorted(os.listdir(folder)):
        name, path = prefix + base, os.path.join(folder, base)
        if ignored(name, is_folder=os.path.isdir(path)):
            continue
        if os.path.islink(path):
            if link := _kept_link(name, path, trail):
                yield _Entry(name, path, tarfile.SYMTYPE, link=link)
                continue
            path = os.path.realpath(path)
        try:
            status = os.stat(path)
        except FileNotFoundError:
            continue
        if stat.S_ISDIR(status.st_mode):
            yield _Entry(name, path, tarfile.DIRTYPE)
            yield from _walk(path, f"{name}/", ignored, (*trail, path))
        elif stat.S_ISREG(status.st_mode):  # Sockets and pipes mean nothing elsewhere.
            yield _Entry(name, path, tarfile.REGTYPE, status.st_size)


def _kept_link(name: str, path: str, trail: tuple[str, ...]) -> str | None:
    """Return where a link points in the copy, or None if it would break there, and its target has to travel."""
    written, target, root = os.readlink(path), Path(os.path.realpath(path)), trail[0]
    if target.is_relative_to(root):
        return os.path.relpath(target, os.path.dirname(os.path.join(root, name)))
    circular = any(Path(folder).is_relative_to(target) for folder in trail)
    return written if os.path.isabs(written) or circular or not os.path.exists(target) else None


def _check_size(folder: Path, entries: list[_Entry]) -> None:
    if len(entries) > limits.WORKSPACE_FILES:
        fullest = Counter(entry.name.partition("/")[0] for entry in entries).most_common(3)
        raise InvalidJob(
            f"workspace={str(folder)!r} holds more than {limits.WORKSPACE_FILES:,} files; {_REMEDY}. "
            f"Most are in {', '.join(name for name, _ in fullest)}"
        )
    total = sum(entry.size for entry in entries)
    if total > limits.WORKSPACE_BYTES:
        largest = heapq.nlargest(5, entries, key=lambda entry: entry.size)
        raise InvalidJob(
            f"workspace={str(folder)!r} holds {limits.size_text(total)}, and the limit is "
            f"{limits.size_text(limits.WORKSPACE_BYTES)}; {_REMEDY}. The largest files are "
            + ", ".join(f"{entry.name} ({limits.size_text(entry.size)})" for entry in largest if entry.size)
        )


def _pack(entries: list[_Entry], into: IO[bytes]) -> None:
    with tarfile.open(fileobj=into, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8") as tar:
        for entry in entries:
            member = tarfile.TarInfo(entry.name)
            member.type, member.linkname, member.mtime, member.mode = entry.kind, entry.link, _MTIME, 0o755
            if not member.isreg():
                tar.addfile(member)
                continue
            try:
                with open(entry.path, "rb") as file:
                    runnable = os.fstat(file.fileno()).st_mode & stat.S_IXUSR
                    content = file.read()
            except FileNotFoundError:  # An editor's temporary file, say.
                continue
            member.size, member.mode = len(content), 0o755 if runnable else 0o644
            tar.addfile(member, io.BytesIO(content))
