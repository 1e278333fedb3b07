"""Copying a file or a folder of a job to an address."""

import json
import logging
import posixpath
from collections.abc import Iterator, Mapping
from functools import partial
from hashlib import sha256

from airflow_torchx.backends.client import ClusterClient
from airflow_torchx.backends.outage_retry import OUTAGES, retry_during_outage
from airflow_torchx.client.native import disk_store_of
from airflow_torchx.exceptions import InvalidJob, TransferFailed
from airflow_torchx.models import limits
from airflow_torchx.models.staging import Location, basename, split_job_path
from airflow_torchx.runtime import transfer
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.staging.destination import Destination
from airflow_torchx.staging.locations import SUCCESS, reporting
from airflow_torchx.staging.pieces import Piece, Progress, amount, batches, read_ahead

log = logging.getLogger(__name__)

#: Their product is in flight at any time. It fills 1 Gbit/s with round trips of 100 ms.
_BATCH_BYTES, _BATCHES_AT_ONCE = 2 * limits.MIB, 6


class Download:
    """A path on a job's cluster, listed and ready to be copied.

    :param what: What messages call it.
    """

    def __init__(self, client: ClusterClient, app_id: str, path: str, what: str) -> None:
        store = disk_store_of(client)
        if not store:
            scheduler = client.cluster.scheduler
            raise InvalidJob(f"{what} cannot be fetched from {scheduler}; have the program write it to storage itself")
        self._client, self._app_id, self._store, self._what = client, app_id, store, what
        self._limit = client.cluster.options.outage_limit
        base, rest, follow_base = retry_during_outage(partial(self._resolve, path), self._limit)
        #: Where it is on the cluster.
        self.path = posixpath.normpath(posixpath.join(base, rest))
        list_files = partial(store.host.call, transfer.list_files, base, rest, follow_base=follow_base)
        listing = retry_during_outage(list_files, self._limit)
        if listing["problem"]:
            raise TransferFailed(f"{what} cannot be copied: {listing['problem']}")
        for name in filter(None, listing["files"]):
            if {"", ".", ".."} & set(name.split("/")):
                raise TransferFailed(f"{what} cannot be copied: the cluster lists {name!r}, which is outside it")
        self._files = listing["files"]

    @property
    def exists(self) -> bool:
        """Whether it is a file, or a folder that holds one."""
        return bool(self._files)

    def copy_to(self, location: Location, task: str | None = None) -> str:
        """Copy it, and return the copy's address. As with ``cp``, a file goes into an address that is a folder.

        :param task: The task instance whose output this is. A folder then gets a ``_SUCCESS`` file.
        """
        sizes = {name: file["size"] for name, file in self._files.items() if not (task and name == SUCCESS)}
        version = sha256(json.dumps([self._app_id, self._files]).encode()).hexdigest()[:16]
        if "" in sizes and (location.address.endswith("/") or (location.is_local and location.fs.isdir(location.path))):
            name = basename(self.path)
            location = Location(f"{location.address.rstrip('/')}/{name}", location.fs, f"{location.path}/{name}")
        with reporting(f"copy {self.path} to {location.address}"):
            destination = Destination(location, sizes, task or self._app_id, version)
            if task and "" not in sizes and destination.is_complete():
                log.info("%s: an earlier try has copied it to %s", self._what, location.address)
                return location.address
            missing = destination.missing()
            rest = f", of which an earlier try left {amount(missing)} to do" if missing != sizes else ""
            log.info("%s: copying %s%s to %s", self._what, amount(sizes), rest and f"{rest},", location.address)
            progress = Progress(self._what, missing)
            destination.write(self._read(missing, progress))
            destination.publish(self._client.handle(self._app_id) if task else None)
        progress.finish()
        return location.address

    def _read(self, sizes: Mapping[str, int], progress: Progress) -> Iterator[list[tuple[Piece, bytes]]]:
        for batch, future in read_ahead(self._read_batch, batches(sizes, _BATCH_BYTES), threads=_BATCHES_AT_ONCE):
            try:
                yield future.result()
            except OUTAGES:  # It is waited out in this thread, where a kill or a timeout can end the wait.
                yield retry_during_outage(partial(self._read_batch, batch), self._limit)
            progress.add(batch)

    def _read_batch(self, batch: list[Piece]) -> list[tuple[Piece, bytes]]:
        wanted = [(self._files[piece.name], piece.offset, piece.length) for piece in batch]
        pieces = []
        for piece, data in zip(batch, self._store.host.call(transfer.read_pieces, wanted), strict=True):
            if data is None or len(data) != piece.length:
                path = self._files[piece.name]["path"]
                raise TransferFailed(f"{path} changed while it was copied; try again once nothing writes to it")
            pieces.append((piece, data))
        return pieces

    def _resolve(self, path: str) -> tuple[str, str, bool]:
        """Return the folder that a path must stay in, the path within it, and whether that folder may be a link."""
        macro, rest = split_job_path(path, self._what)
        job = self._store.look_up(self._app_id)
        if job.fault and job.job_dir:
            raise TransferFailed(f"{self._what} cannot be copied: {job.fault}")
        if not (job.manifest and job.job_dir):
            raise TransferFailed(f"{self._what} cannot be copied, as the cluster has no folder of {self._app_id}")
        manifest = job.manifest
        if macro.startswith("outputs."):
            name = macro.removeprefix("outputs.")
            path = posixpath.join(manifest.get("outputs", {}).get(name, name), rest)
            return manifest.get("outputs_dir") or JobFolder(job.job_dir).outputs, path, False
        if macro == "checkpoint_dir":
            return str(manifest["checkpoint_dir"]), rest, True
        if not macro and rest.startswith(("/", "~")):
            return *posixpath.split(rest.rstrip("/")), True
        return self._store.host.call(transfer.first_folder, manifest.get("starts_in") or [job.job_dir]), rest, True
