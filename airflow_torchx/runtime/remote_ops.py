"""The operations that a transport runs on the cluster. Each is one round trip, and takes JSON values and bytes.

``roots`` are the job roots to look in: the one to create jobs in, then the connection's own, which links to them.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import fnmatch
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from typing import TypedDict

from airflow_torchx.runtime import atomic_files, processes, uncached
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.runtime.plan import Plan
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.text import last_line, to_bytes

#: Errors that concern one file. Any other concerns the disk, and so is an outage.
_NO_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENXIO)

_locks: dict[str, int] = {}


class Environment(TypedDict, total=False):
    """A command's variables: this process's that match ``keep`` (by default all) and not ``drop``, then ``set``."""

    keep: list[str]
    drop: list[str]
    set: dict[str, str]


class Completed(TypedDict):
    #: None if the command was killed at its timeout.
    code: int | None
    stdout: str
    stderr: str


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
            out, err = process.communicate(to_bytes(stdin), timeout)
        except subprocess.TimeoutExpired as late:
            said = last_line((late.stderr or b"").decode(errors="replace"))
            problem = f"{command[0]} did not answer in {timeout:g} s" + (f" ({said})" if said else "")
            return Completed(code=None, stdout="", stderr=problem)
        finally:
            if process.returncode is None:  # Also when the task is killed, which must not wait for the command.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return Completed(code=process.returncode, stdout=out.decode(errors="replace"), stderr=err.decode(errors="replace"))


def variables(environment: Environment) -> dict[str, str]:
    """Return the variables that an ``Environment`` selects. Airflow's are never among them."""

    def matches(name: str, patterns: list[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    keep, drop, own = environment.get("keep", ["*"]), environment.get("drop", []), processes.inheritable()
    kept = {name: value for name, value in own.items() if matches(name, keep) and not matches(name, drop)}
    return {**kept, **environment.get("set", {})}


def expand(path: str) -> str:
    """Make a path absolute. A relative one starts at the user's home, which is the same for every process."""
    return os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(path)))


def open_job(roots: list[str], app_id: str) -> str:
    """Return the job's folder. Create it if there is none, with a link to it in the last root."""
    if found := find(roots, app_id):
        return found
    path, index = (JobRoot(expand(root)).job(app_id) for root in (roots[0], roots[-1]))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.makedirs(path, mode=0o700, exist_ok=True)
    with contextlib.suppress(OSError):  # With a read-only home, it takes the same job_root to find the job.
        os.makedirs(os.path.dirname(index), exist_ok=True)
        os.symlink(path, index)
    return find(roots, app_id) or path


def lock(path: str, owner: str) -> bool:
    """Try to take a lock, which lasts until ``unlock`` or this process's end. A disk without locks always grants it."""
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


def missing_paths(paths: list[str]) -> list[str]:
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
        atomic_files.write(path, data, replace=replace)


def stage(path: str, plan: Plan, files: dict[str, bytes]) -> None:
    """Write a job's reserves, its plan, and then the other files.

    An earlier plan's token is kept. Two hosts may submit one key at once, and a leader may have read that plan.
    """
    folder = JobFolder(path)
    write(folder.reserves(), replace=False)
    data = json.dumps(plan).encode()
    atomic_files.write(folder.plan, data, replace=False)
    first = atomic_files.read(folder.plan)
    if not first:
        raise OSError(errno.EAGAIN, "another host is writing the plan", folder.plan)
    if first.encode() != data:
        atomic_files.write(folder.plan, json.dumps({**plan, "token": json.loads(first)["token"]}).encode())
    write(files)


def unstage(path: str) -> None:
    """Delete what a refused submission wrote, unless another submission of the key was accepted."""
    folder = JobFolder(path)
    if not (uncached.exists(folder.receipt) or uncached.exists(folder.claim)):
        remove([folder.manifest, folder.plan, atomic_files.reserve_of(folder.record)])


def remove(paths: list[str]) -> None:
    """Delete files, links and whole folders."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)


def list_jobs(roots: list[str]) -> list[str]:
    names: set[str] = set()
    for root in roots:
        with contextlib.suppress(FileNotFoundError):
            names.update(os.listdir(JobRoot(expand(root)).jobs))
    return sorted(names)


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
        path = JobRoot(expand(root)).job(app_id)
        try:
            if uncached.exists(path):
                return os.readlink(path) if os.path.islink(path) else path
        except PermissionError:
            if root == roots[0]:  # The other may lie in a home that this user cannot enter.
                raise
    return None


def _read(path: str, offset: int, limit: int, newest: bool) -> tuple[int, bytes, int]:
    # This may run inside Airflow, where a link would show Airflow's own files, and a pipe would hold up every job.
    try:
        descriptor = uncached.open_current(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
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
