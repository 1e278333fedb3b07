"""What a transport does on the cluster. Each function is one round trip, over plain values: JSON's, and bytes.

``roots`` are the job roots to look in: the one to create jobs in, then the connection's own, which links to them.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import fnmatch
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from typing import TypedDict

from airflow_torchx.node import processes, record
from airflow_torchx.node.record import JobFolder

#: Faults of one file. Any other is the disk's, and so an outage.
_NO_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENXIO)

_locks: dict[str, int] = {}


class Environment(TypedDict, total=False):
    """A command's variables: the clerk's own that match ``keep`` (by default all) and not ``drop``, then ``set``."""

    keep: list[str]
    drop: list[str]
    set: dict[str, str]


class Completed(TypedDict):
    #: None if the command was killed at its timeout.
    code: int | None
    stdout: str
    stderr: str


class Files(TypedDict):
    """A job folder's small files, as text."""

    path: str | None
    fault: str | None
    manifest: str | None
    record: str | None
    claim: str | None
    receipt: str | None
    withdrawn: str | None
    idle: float
    #: It changes when the record does. None if that cannot be told.
    stamp: str | None


def run(command: list[str], stdin: str, timeout: float, environment: Environment) -> Completed:
    """Run a command with no shell. A missing one has code 127."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=variables(environment), cwd="/", start_new_session=True
        )
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return Completed(code=127, stdout="", stderr=f"{command[0]}: command not found")
    with process:
        try:
            out, err = process.communicate(stdin.encode(), timeout)
        except subprocess.TimeoutExpired:
            return Completed(code=None, stdout="", stderr=f"{command[0]} did not answer in {timeout:g} s")
        finally:
            if process.returncode is None:  # Also when the task is killed, which must not wait for the command.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return Completed(code=process.returncode, stdout=out.decode(errors="replace"), stderr=err.decode(errors="replace"))


def variables(environment: Environment) -> dict[str, str]:
    def matches(name: str, patterns: list[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    keep, drop, own = environment.get("keep", ["*"]), environment.get("drop", []), processes.inheritable()
    kept = {name: value for name, value in own.items() if matches(name, keep) and not matches(name, drop)}
    return {**kept, **environment.get("set", {})}


def expand(path: str) -> str:
    """Make a path absolute. A relative one starts at the user's home, which is the same for every process."""
    return os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(path)))


def open_job(roots: list[str], app_id: str) -> str:
    """Return the job's folder, made if need be."""
    found = find(roots, app_id)
    if found:
        return found
    path, index = (f"{expand(root)}/jobs/{app_id}" for root in (roots[0], roots[-1]))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.makedirs(path, mode=0o700, exist_ok=True)
    with contextlib.suppress(OSError):  # With a read-only home, it takes the same job_root to find the job.
        os.makedirs(os.path.dirname(index), exist_ok=True)
        os.symlink(path, index)
    return find(roots, app_id) or path


def lock(path: str, owner: str) -> bool:
    """Try for a lock, which ends with ``unlock`` or with this process. Where the disk has no locks, all succeed."""
    if owner in _locks:
        return True
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            os.close(descriptor)
            return False
    _locks[owner] = descriptor
    return True


def unlock(owner: str) -> None:
    if owner in _locks:
        os.close(_locks.pop(owner))


def absent(paths: list[str]) -> list[str]:
    """Return the paths that do not exist. Touch the others, so that a clean-up sees them as in use."""
    missing = []
    for path in paths:
        try:
            os.utime(path)
        except FileNotFoundError:
            missing.append(path)
    return missing


def write(files: dict[str, bytes], replace: bool = True) -> None:
    for path, data in files.items():
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        record.write(path, data, replace=replace)


def remove(paths: list[str]) -> None:
    """Delete files, links and whole folders."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)


def list_jobs(roots: list[str]) -> list[str]:
    names: set[str] = set()
    for root in roots:
        with contextlib.suppress(FileNotFoundError):
            names.update(os.listdir(f"{expand(root)}/jobs"))
    return sorted(names)


def survey(roots: list[str], jobs: dict[str, str | None], stamps: dict[str, str]) -> dict[str, Files]:
    """Read each job's small files. Where the caller gives the job's folder, it has the manifest too.

    A job whose record still has its stamp in ``stamps`` is left out.
    """
    return {
        app_id: _survey(roots, app_id, path)
        for app_id, path in jobs.items()
        if not (path and app_id in stamps and stamps[app_id] == _stamp(path))
    }


def read(slices: list[tuple[str, int, int, bool]], budget: int = sys.maxsize) -> list[tuple[int, bytes, int]]:
    """For each (path, offset, limit, newest), return (start, data, size).

    With ``newest``, and more than ``limit`` bytes after the offset, the last ones are read. A missing file is empty,
    and so is one that the job has made unreadable, or has replaced with a link, a pipe or a folder. Once ``budget``
    bytes are read, the files that remain seem to end at their offsets.
    """
    chunks = []
    for path, offset, limit, newest in slices:
        chunk = _read(path, offset, limit, newest) if budget > 0 else (offset, b"", offset)
        budget -= len(chunk[1])
        chunks.append(chunk)
    return chunks


def find(roots: list[str], app_id: str) -> str | None:
    """Return the job's folder, if it has one."""
    for root in reversed(roots):
        path = f"{expand(root)}/jobs/{app_id}"
        if os.path.lexists(path):
            return os.readlink(path) if os.path.islink(path) else path
    return None


def _read(path: str, offset: int, limit: int, newest: bool) -> tuple[int, bytes, int]:
    # This may run inside Airflow, where a link would show Airflow's own files, and a pipe would hold up every job.
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno not in _NO_FILE:
            raise
        return offset, b"", 0
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return offset, b"", 0
        start = max(offset, status.st_size - limit) if newest else offset
        length = min(limit, status.st_size - start)
        return start, os.pread(descriptor, length, start) if length > 0 else b"", status.st_size
    finally:
        os.close(descriptor)


def _stamp(path: str) -> str | None:
    try:
        descriptor = os.open(f"{path}/{record.RECORD}", os.O_RDONLY)  # NFS may answer a mere stat from its cache.
        try:
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        return "" if error.errno == errno.ENOENT else None
    return f"{status.st_ino} {status.st_mtime_ns} {status.st_size}"


def _survey(roots: list[str], app_id: str, known: str | None) -> Files:
    path = known or find(roots, app_id)
    files = Files(
        path=path, fault=None, manifest=None, record=None, claim=None, receipt=None, withdrawn=None, idle=0, stamp=None
    )
    try:
        if path:
            folder, files["stamp"] = JobFolder(path), _stamp(path)
            files["manifest"] = None if known else record.read(folder.manifest)
            files["record"] = record.read(folder.record)
            files["withdrawn"] = record.read(folder.withdrawn)
            if files["record"]:
                files["idle"] = time.time() - os.stat(folder.record).st_mtime
                return files
            files["claim"], files["receipt"] = record.read(folder.claim), record.read(folder.receipt)
        if not (files["claim"] or files["receipt"]):
            # A job that is not there is one thing. A disk that is not mounted is another.
            os.stat(os.path.dirname(path) if path else f"{expand(roots[0])}/jobs")
            if known and not os.path.lexists(known):
                files["path"] = None
    except OSError as error:
        files["fault"] = f"the job's folder cannot be read: {error}"
    return files
