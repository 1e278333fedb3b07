"""Deleting the files of an ended job that can hold its secrets."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import shutil

from airflow_torchx.runtime import atomic_files, uncached
from airflow_torchx.runtime.record import JobFolder

#: What a supervisor copies from the plan into a replica's folder, and the result, which the record has redacted.
_REPLICA_FILES = ("*.sh", "*.sh.*.tmp", "files", "result*.json")


def remove_secrets(folder: JobFolder, *, keep_plan: bool = False) -> None:
    """Delete the plan and what was copied from it. A requeue needs the plan, and makes the copies again.

    A fault of the disk is not raised. The plan goes last, so whoever still finds it can try again.
    """
    with contextlib.suppress(OSError):
        replicas = f"{folder.path}/replicas"
        for replica in uncached.names(replicas) if uncached.exists(replicas) else ():
            _remove(f"{replicas}/{replica}", *_REPLICA_FILES)
        for name in uncached.names(folder.elements) if uncached.exists(folder.elements) else ():
            element = JobFolder(f"{folder.elements}/{name}")
            if name.isdecimal() and uncached.exists(element.plan):
                remove_secrets(element)
        if not keep_plan:
            unused = (atomic_files.reserve_of(folder.record), atomic_files.reserve_of(folder.claim))
            _remove(folder.path, *map(os.path.basename, (*unused, f"{folder.plan}.*.tmp", folder.plan)))


def remove_secrets_of(paths: list[str]) -> None:
    """Do ``remove_secrets`` for several job folders, in one call over a transport."""
    for path in paths:
        remove_secrets(JobFolder(path))


def _remove(folder: str, *patterns: str) -> None:
    if not uncached.exists(folder) or os.path.islink(folder) or not os.path.isdir(folder):
        return
    before, names = os.stat(folder), uncached.names(folder)
    for path in (f"{folder}/{name}" for pattern in patterns for name in fnmatch.filter(names, pattern)):
        if uncached.exists(path):
            (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)
    with contextlib.suppress(OSError):  # `airflow torchx gc` must not take this for a use of the folder.
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
