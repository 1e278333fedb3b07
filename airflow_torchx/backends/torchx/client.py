"""One of TorchX's schedulers as a ``ClusterClient``, with the guarantees that it can give."""

import inspect
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Stream
from torchx.specs import AppState

from airflow_torchx.backends.cluster_client import ClusterClient, LogChunk, LogRange, Submission
from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.backends.planning import new_manifest
from airflow_torchx.backends.torchx import errors, request
from airflow_torchx.backends.torchx.options import TorchXOptions, get_scheduler
from airflow_torchx.backends.torchx.status import status_of
from airflow_torchx.backends.torchx.store import Receipt, Receipts
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.status import ENDED, JobStatus
from airflow_torchx.runtime.record import LOGS, VERSION, Manifest
from airflow_torchx.runtime.text import Redactor

log = logging.getLogger(__name__)

# TorchX names a job before it sends it: the app's name, a dash, and random letters.
_MADE_UP_NAME = re.compile(r"[\w.-]*-[a-z0-9]{6,}\b")


class TorchXClient(ClusterClient):
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._scheduler = get_scheduler(cluster.scheduler)
        self._receipts = Receipts(cluster)

    def app_id_for(self, key: str) -> None:
        return None

    def preview(self, job: JobSpec, key: str) -> str:
        return request.preview(self._scheduler, self.cluster, job)

    def start(self, job: JobSpec, key: str) -> Submission:
        return retry_during_outage(partial(self._submit_or_adopt, job, key), self.cluster.options.outage_limit)

    def statuses(self, app_ids: Sequence[str]) -> dict[str, JobStatus]:
        statuses, faults = {}, []
        for app_id in app_ids:
            handle = self.handle(app_id)
            try:
                statuses[app_id] = status_of(handle, app_id, self._describe(app_id), self._receipts.of_job(app_id))
            except ClusterUnreachable as fault:
                faults.append(fault)
                statuses[app_id] = JobStatus(handle, AppState.UNKNOWN, str(fault))
        if faults and len(faults) == len(app_ids):
            raise faults[0]
        return statuses

    def read(self, ranges: Sequence[LogRange]) -> list[LogChunk]:
        return [self._read(part) for part in ranges]

    def stop(self, app_id: str, *, ended: bool = False) -> None:
        described = self._describe(app_id)
        if described and described.state in ENDED:
            return
        # Kubernetes cancels by deleting, after which only this tells a cancelled job from a lost one.
        if not ended and (receipt := self._receipts.of_job(app_id)):
            receipt["cancelled"] = True
            self._receipts.save_job(receipt)
        try:
            if described:
                self._scheduler.cancel(app_id)
        except Exception as error:
            if errors.http_status(error) != 404:
                raise errors.outage(self.cluster.scheduler, error) from error

    def manifests(self, app_ids: Sequence[str] | None = None) -> list[Manifest]:
        receipts = map(self._receipts.of_job, self._receipts.app_ids() if app_ids is None else app_ids)
        return [receipt["manifest"] for receipt in receipts if receipt]

    def request(self, app_id: str) -> str | None:
        receipt = self._receipts.of_job(app_id)
        return receipt["request"] if receipt else None

    def _submit_or_adopt(self, job: JobSpec, key: str) -> Submission:
        shown = self.preview(job, key)  # An invalid job is refused before anything is written.
        with self._receipts.submit_lock(key):
            before = self._receipts.of_key(key)
            if before and before["app_id"]:
                return Submission(before["app_id"], before["app_id"], adopted=True)
            names = before["names"] if before else []
            found = self._listed_under(names) if before else None
            app_id = found or self._send(job, key, names)
            counts = {role.name: role.num_replicas for role in job.app.roles}
            manifest = new_manifest(app_id, self.cluster.scheduler, job.app.name, job.labels, counts)
            self._receipts.save_job(
                Receipt(version=VERSION, manifest=manifest, request=shown, secrets=job.all_secrets, cancelled=False)
            )
            self._receipts.save_key(key, app_id, [])
            return Submission(app_id, app_id, adopted=bool(found))

    def _send(self, job: JobSpec, key: str, earlier_names: list[str]) -> str:
        with request.prepared(self._scheduler, self.cluster, job) as info:
            # A name in the job's own arguments, such as another job's, does not identify it.
            own = set(_MADE_UP_NAME.findall(repr(job.app)))
            names = {*earlier_names, *(set(_MADE_UP_NAME.findall(str(info))) - own)}
            self._receipts.save_key(key, None, sorted(names))
            try:
                return str(self._scheduler.schedule(info))
            except Exception as error:
                problem = errors.of_submission(self.cluster.scheduler, error, job.all_secrets)
                if isinstance(problem, InvalidJob) and not earlier_names:
                    self._receipts.delete_key(key)
                raise problem from None

    def _listed_under(self, names: Sequence[str]) -> str | None:
        """Look for the job of a submission that got no answer."""
        listing: Callable[..., list[ListAppResponse]] = self._scheduler.list
        cfg = cast(TorchXOptions, self.cluster.options).for_torchx()
        try:
            listed = listing(cfg) if inspect.signature(listing).parameters else listing()  # It differs by release.
            app_ids = [str(each.app_id) for each in listed]
        except (NotImplementedError, KeyError):  # Kubernetes's needs a namespace in the kubeconfig's context.
            app_ids = []
        except Exception as error:
            raise errors.outage(self.cluster.scheduler, error) from error
        found = next((app_id for app_id in app_ids if app_id.rpartition(":")[2] in names), None)
        if not found:
            log.warning(
                "A submission got no answer, and %s lists no job of it; submitting again", self.cluster.scheduler
            )
        return found

    def _describe(self, app_id: str) -> DescribeAppResponse | None:
        try:
            described = self._scheduler.describe(app_id)
        except Exception as error:
            if errors.http_status(error) == 404:
                return None
            raise errors.outage(self.cluster.scheduler, error) from error
        # local_docker calls a job a success if all of its containers are, also when there are none.
        return None if described and self.cluster.scheduler == "local_docker" and not described.roles else described

    def _read(self, part: LogRange) -> LogChunk:
        """Read a part of a log. These schedulers have no offsets, so this goes through the whole log."""
        window, size = bytearray(), 0
        try:
            for piece in self._log(part):
                window += piece[max(part.offset - size, 0) :]
                size += len(piece)
                if part.newest:
                    del window[: max(len(window) - part.limit, 0)]
                else:
                    del window[part.limit :]
        except Exception as error:  # The replica has not started, say, or the scheduler keeps no logs.
            log.debug("No log of %s yet: %r", part.replica, error)
        size = max(size, part.offset)
        return LogChunk(size - len(window) if part.newest else part.offset, bytes(window), size)

    def _log(self, part: LogRange) -> Iterator[bytes]:
        if part.stream not in LOGS:
            return
        receipt = self._receipts.of_job(part.app_id)
        redactor = Redactor(receipt["secrets"] if receipt else ())
        role, _, number = part.replica.rpartition("/")
        streams = None if part.stream == "combined" else Stream(part.stream)
        ending = ""
        for line in self._scheduler.log_iter(part.app_id, role, int(number), streams=streams):
            if text := ending + line:
                yield redactor.feed(text.encode(errors="replace"))
            ending = "" if line.endswith("\n") else "\n"  # Some leave it out.
        yield redactor.feed(b"")
