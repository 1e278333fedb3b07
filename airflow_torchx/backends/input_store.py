"""Sending inputs to the store in a job root, where each version is kept once for all jobs."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from uuid import uuid4

from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.backends.submit_host import SubmitHost
from airflow_torchx.exceptions import ClusterUnreachable, DiskFull, InvalidJob, TransferFailed
from airflow_torchx.models.staging import Input
from airflow_torchx.runtime import remote_ops, transfer
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.staging.batches import Progress, count_and_size
from airflow_torchx.staging.inputs import read_input
from airflow_torchx.staging.locations import within
from airflow_torchx.transport.base import P, R

log = logging.getLogger(__name__)

#: How many files one call checks, so that it ends within the transport's timeout on a slow disk.
_FILES_PER_CHECK = 10_000


class InputUpload:
    """Brings one input of a job to the cluster, or those of its files that are not there yet."""

    def __init__(self, host: SubmitHost, job: JobFolder, name: str, listed: Input) -> None:
        self._host, self._job, self._name, self._input = host, job, name, listed
        stored = JobRoot.of(job.path).input(listed.digest)
        self._stored, self._path = stored, stored.content(listed.basename)
        self._what = f"Input {name!r}"

    def send(self) -> None:
        if self._missing():
            with self._locked():
                if missing := self._missing():
                    self._send(missing)
                    return
        log.info("%s: %s is on the cluster already", self._what, self._input.location.address)

    def _send(self, sizes: dict[str, int]) -> None:
        log.info("%s: copying %s (%s) to the cluster", self._what, self._input.location.address, count_and_size(sizes))
        progress = Progress(self._what, sizes)
        try:
            for batch in read_input(self._name, self._input, sizes):
                pieces = [(within(self._path, piece.name), piece.offset, data, piece.is_last) for piece, data in batch]
                self._call(transfer.write_pieces, self._job.input_draft, pieces)
                progress.add([piece for piece, _ in batch])
        except (DiskFull, InvalidJob, TransferFailed):
            with suppress(ClusterUnreachable):  # Half a file may be what fills the disk, and no later try continues it.
                self._host.call(transfer.remove_drafts, self._job.input_draft)
            raise
        progress.finish()

    def _missing(self) -> dict[str, int]:
        files, missing = iter(self._input.files.items()), set()
        while sizes := {within(self._path, name): size for name, size in islice(files, _FILES_PER_CHECK)}:
            missing.update(self._call(transfer.missing_files, self._stored.path, sizes))
        return {name: size for name, size in self._input.files.items() if within(self._path, name) in missing}

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Have the other tasks of a sweep wait. Without the lock, they would only send the same files too."""
        owner = uuid4().hex
        try:
            if not self._call(remote_ops.lock, self._stored.lock, owner):
                log.info("%s: waiting for another task that is copying it", self._what)
                while not self._call(remote_ops.lock, self._stored.lock, owner):
                    time.sleep(1)
            yield
        finally:
            with suppress(ClusterUnreachable):  # The lock ends with the connection.
                self._host.call(remote_ops.unlock, owner)

    def _call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        call = partial(self._host.call, function, *args, **kwargs)
        return retry_during_outage(call, self._host.cluster.options.outage_limit)
