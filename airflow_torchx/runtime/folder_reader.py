"""Reads the folders of many jobs in one round trip, for a poll. ``roots`` are as in ``remote_ops``."""

from __future__ import annotations

import errno
import os
import time
from typing import TypedDict

from airflow_torchx.runtime import atomic_files, record, uncached
from airflow_torchx.runtime.array.files import Survey, survey
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.remote_ops import expand, find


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
    #: The seconds from its submission until it was withdrawn, for a job that never started.
    waited: float | None
    #: Whether the plan, with the job's secrets, is still there.
    has_plan: bool
    #: It changes when the record does. None if that is unknown.
    stamp: str | None
    array: Survey | None


def read_job_files(
    roots: list[str],
    jobs: dict[str, str | None],
    stamps: dict[str, str],
    waiting: list[str],
    live_arrays: dict[str, list[int]] | None = None,
) -> dict[str, Files]:
    """Read each job's small files. Where the caller gives the job's folder, it has the manifest too.

    A job whose record still has its stamp in ``stamps`` is left out. For one that is ``waiting`` in a queue, the
    file system's cached stamp is good enough. With ``live_arrays``, every array's elements are read too, but for those
    that it lists.
    """
    queued = set(waiting)
    return {
        app_id: _survey(roots, app_id, path, live_arrays)
        for app_id, path in jobs.items()
        if not (path and app_id in stamps and stamps[app_id] == _stamp(path, cached=app_id in queued))
    }


def _stamp(path: str, *, cached: bool = False) -> str | None:
    """Return a value that changes with the job's record: "" if it has none, and None if it cannot be read."""
    try:
        descriptor = (os.open if cached else uncached.open_current)(f"{path}/{record.RECORD}", os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        return "" if error.errno == errno.ENOENT else None
    return f"{status.st_ino} {status.st_mtime_ns} {status.st_size}"


def _survey(roots: list[str], app_id: str, known: str | None, live_arrays: dict[str, list[int]] | None) -> Files:
    files = Files(
        path=known,
        fault=None,
        manifest=None,
        record=None,
        claim=None,
        receipt=None,
        withdrawn=None,
        idle=0,
        waited=None,
        has_plan=False,
        stamp=None,
        array=None,
    )
    try:
        files["path"] = known or JobRoot(expand(roots[0])).job(app_id)  # Reported if the search fails.
        files["path"] = path = known or find(roots, app_id)
        if path and uncached.exists(path):
            folder = JobFolder(path)
            present = {f"{path}/{name}" for name in uncached.names(path)}
            _read_folder(folder, present, files, with_manifest=not known)
            if live_arrays is not None and folder.elements in present:
                files["array"] = survey(folder, live_arrays.get(app_id))
        else:
            # This raises if the disk is not mounted, which must not pass for a missing job.
            os.stat(os.path.dirname(path) if path else JobRoot(expand(roots[0])).jobs)
            files["path"] = None if known else path
    except (OSError, ValueError) as error:
        files["fault"] = f"the job's folder cannot be read: {error}"
    return files


def _read_folder(folder: JobFolder, present: set[str], files: Files, *, with_manifest: bool) -> None:
    def text(path: str) -> str | None:
        return atomic_files.read(path) if path in present else None

    files["stamp"] = _stamp(folder.path) if folder.record in present else ""
    files["has_plan"] = folder.plan in present
    files["manifest"] = text(folder.manifest) if with_manifest else None
    files["record"] = text(folder.record)
    if folder.withdrawn in present:  # Without hard links, it is empty for a moment.
        files["withdrawn"] = text(folder.withdrawn) or record.CANCELLED
    if files["record"]:
        files["idle"] = time.time() - os.stat(folder.record).st_mtime
    else:
        files["claim"], files["receipt"] = text(folder.claim) or None, text(folder.receipt)
        if files["claim"] == record.UNCLAIMABLE:
            files["claim"], files["withdrawn"] = None, files["withdrawn"] or record.CANCELLED
        if not files["claim"] and {folder.withdrawn, folder.manifest} <= present:
            files["waited"] = os.path.getmtime(folder.withdrawn) - os.path.getmtime(folder.manifest)
