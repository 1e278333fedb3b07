"""The worker's own files on the jobs that it gave to one of TorchX's schedulers, which know nothing of keys."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict, cast
from urllib.parse import quote, unquote

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import app_id_of
from airflow_torchx.runtime import atomic_files, record


class Receipt(TypedDict):
    version: int
    manifest: record.Manifest
    #: Secrets masked.
    request: str
    #: To redact from the job's logs.
    secrets: list[str]
    cancelled: bool


class KeyState(TypedDict):
    version: int
    #: None from just before the submission until the scheduler has answered.
    app_id: str | None
    #: The strings in the request that look like the name that TorchX made up for the job.
    names: list[str]


class Receipts:
    def __init__(self, cluster: Cluster) -> None:
        self._folder = Path(os.path.expanduser(cluster.job_root), "stock", quote(cluster.scheduler, safe=""))

    @contextmanager
    def submit_lock(self, key: str) -> Iterator[None]:
        try:
            for folder in (self._folder / "keys", self._folder / "jobs"):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = self._key_file(key).with_suffix(".lock").open("w")
        except OSError as error:
            raise InvalidJob(f'cfg["job_root"] cannot be written on the worker ({error}); name another') from None
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def of_key(self, key: str) -> KeyState | None:
        return cast("KeyState | None", _read(self._key_file(key)))

    def save_key(self, key: str, app_id: str | None, names: list[str]) -> None:
        _write(self._key_file(key), KeyState(version=record.VERSION, app_id=app_id, names=names))

    def delete_key(self, key: str) -> None:
        self._key_file(key).unlink(missing_ok=True)

    def of_job(self, app_id: str) -> Receipt | None:
        return cast("Receipt | None", _read(self._job_file(app_id)))

    def save_job(self, receipt: Receipt) -> None:
        _write(self._job_file(receipt["manifest"]["app_id"]), receipt)

    def app_ids(self) -> list[str]:
        return sorted(unquote(file.stem) for file in self._folder.glob("jobs/*.json"))

    def _key_file(self, key: str) -> Path:
        return self._folder / "keys" / f"{app_id_of(key)}.json"

    def _job_file(self, app_id: str) -> Path:
        return self._folder / "jobs" / f"{quote(app_id, safe='')}.json"


def _read(file: Path) -> object:
    text = atomic_files.read(str(file))
    return None if text is None else record.decode(text)


def _write(file: Path, document: object) -> None:
    atomic_files.write(str(file), json.dumps(document).encode())
