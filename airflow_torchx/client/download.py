"""Copying a file or a folder of a job to an address."""

import json
import logging
import posixpath
from collections.abc import Generator, Mapping
from contextlib import closing
from functools import partial
from hashlib import sha256

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.backends.outage_retry import OUTAGES, retry_during_outage
from airflow_torchx.client.items import ItemTable
from airflow_torchx.client.native import NativeClient
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob, OutputMissing, TransferFailed
from airflow_torchx.models import limits
from airflow_torchx.models.staging import Location, basename, split_job_path
from airflow_torchx.models.verdict import Observation
from airflow_torchx.runtime.record import JobFolder, Manifest
from airflow_torchx.staging.batches import Piece, Progress, batches, count_and_size, read_ahead
from airflow_torchx.staging.destination import Destination
from airflow_torchx.staging.locations import SUCCESS, stays_inside, store_errors

log = logging.getLogger(__name__)

#: Their product is in flight at any time. It fills 1 Gbit/s with round trips of 100 ms.
_BATCH_BYTES, _BATCHES_AT_ONCE = 2 * limits.MIB, 6


class Download:
    """A path on a job's cluster, listed and ready to be copied.

    :param what: What messages call it.
    """

    def __init__(self, client: ClusterClient, app_id: str, path: str, what: str) -> None:
        if not isinstance(client, NativeClient):
            scheduler = client.cluster.scheduler
            raise InvalidJob(f"{what} cannot be fetched from {scheduler}, which is TorchX's own; use its own tools")
        self._handle, self._what, self._limit = client.handle(app_id), what, client.cluster.options.outage_limit
        macro, rest = split_job_path(path, what)
        job = retry_during_outage(partial(_observe, client, app_id), self._limit)
        if not (job.manifest and job.job_dir):
            raise TransferFailed(f"{what} cannot be copied, as the cluster has no folder of {self._handle}")
        self._source = client.store.file_source(app_id, partial(_hosts_that_wrote, client, app_id, job))
        bases, rest = _bases(job.manifest, JobFolder(job.job_dir), macro, rest)
        list_files = partial(self._source.list_files, bases, rest, is_private=macro.startswith("outputs."))
        listing = retry_during_outage(list_files, self._limit)
        if listing["problem"]:
            raise TransferFailed(f"{what} cannot be copied: {listing['problem']}")
        for name in filter(None, listing["files"]):
            if not stays_inside(name):
                raise TransferFailed(f"{what} cannot be copied: the cluster lists {name!r}, which is outside it")
        #: Where it is on the cluster.
        self.path = listing["path"]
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
        version = sha256(json.dumps([self._handle, self._files], sort_keys=True).encode()).hexdigest()[:16]
        if "" in sizes and (location.address.endswith("/") or (location.is_local and location.fs.isdir(location.path))):
            name = basename(self.path)
            location = Location(f"{location.address.rstrip('/')}/{name}", location.fs, f"{location.path}/{name}")
        with store_errors(f"copy {self.path} to {location.address}"):
            destination = Destination(location, sizes, task or self._handle, version)
            if task and "" not in sizes and destination.is_complete():
                destination.remove_drafts()
                log.info("%s: an earlier try has copied it to %s", self._what, location.address)
                return location.address
            missing = destination.missing()
            rest = "" if missing == sizes else "what an earlier try left, "
            log.info("%s: copying to %s (%s%s)", self._what, location.address, rest, count_and_size(missing))
            progress = Progress(self._what, missing)
            with closing(self._read(missing, progress)) as arriving:
                destination.write(arriving)
            destination.publish(self._handle if task else None)
        progress.finish()
        return location.address

    def _read(self, sizes: Mapping[str, int], progress: Progress) -> Generator[list[tuple[Piece, bytes]], None, None]:
        wanted = list(batches(sizes, _BATCH_BYTES))
        with self._source.reading(self._files, wanted) as read:
            for batch, future in read_ahead(read, wanted, threads=_BATCHES_AT_ONCE):
                try:
                    chunks = future.result()
                except OUTAGES:  # It is waited out in this thread, where a kill or a timeout can end the wait.
                    chunks = retry_during_outage(partial(read, batch), self._limit)
                yield [(piece, self._checked(piece, data)) for piece, data in zip(batch, chunks, strict=True)]
                progress.add(batch)

    def _checked(self, piece: Piece, data: bytes | None) -> bytes:
        if data is None or len(data) != piece.length:
            raise TransferFailed(f"{self.path} changed while it was copied; try again once nothing writes there")
        return data


def _observe(client: NativeClient, app_id: str) -> Observation:
    job = client.observe([app_id])[app_id]
    if job.fault:
        raise ClusterUnreachable(job.fault)
    return job


def _hosts_that_wrote(client: NativeClient, app_id: str, job: Observation) -> set[str]:
    """Return the job's hosts, and those on which a sweep's items succeeded in the task's earlier jobs."""
    hosts = [replica["host"] for replica in job.record["replicas"]] if job.record else []
    if job.record and job.record.get("progress"):
        items = ItemTable(client, app_id).read(client.statuses([app_id])[app_id])
        hosts += [item.host for item in items if item.state == "SUCCEEDED"]
    return set(filter(None, hosts))


def _bases(manifest: Manifest, folder: JobFolder, macro: str, rest: str) -> tuple[list[str], str]:
    """Return the folders in which a path may start, and the path within them."""
    if macro.startswith("outputs."):
        name = macro.removeprefix("outputs.")
        if name not in manifest.get("outputs", {}):
            raise OutputMissing(f"The job was submitted without the output {name!r}; correct the name, or run it again")
        outputs, *path = manifest["outputs"][name].rsplit("/", 2)
        return [outputs], posixpath.join(*path, rest)
    if macro == "checkpoint_dir":
        return [str(manifest["checkpoint_dir"])], rest
    if rest.startswith(("/", "~")):
        parent, name = posixpath.split(rest.rstrip("/"))
        return [parent], name
    return manifest.get("starts_in") or [folder.path], rest
