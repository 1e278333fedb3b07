"""The job store on a disk that a cluster's nodes share. Each job has a folder there."""

import json
import posixpath
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from errno import EACCES, EEXIST, ENOENT, ENOTDIR, EPERM, EROFS
from functools import cached_property
from uuid import uuid4

from torchx.specs import AppState

from airflow_torchx.backends.array_store import EndedElements, live_jobs
from airflow_torchx.backends.base import JobStore
from airflow_torchx.backends.cluster_client import TASK_LABEL, LogChunk, LogRange, newest_job
from airflow_torchx.backends.file_source import DiskFileSource
from airflow_torchx.backends.input_store import InputUpload
from airflow_torchx.backends.outage_retry import OUTAGES
from airflow_torchx.backends.planning import make_manifest
from airflow_torchx.backends.submit_host import SubmitHost
from airflow_torchx.backends.venvs import build_and_stage
from airflow_torchx.exceptions import ClusterUnreachable, DiskFull, InvalidJob
from airflow_torchx.models.handle import app_id_of, is_ours
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.requirements import uv_program
from airflow_torchx.models.status import ENDED
from airflow_torchx.models.verdict import ABANDONED, Observation, SchedulerState
from airflow_torchx.runtime import atomic_files, record, remote_ops, secret_files
from airflow_torchx.runtime.array.files import carry_over
from airflow_torchx.runtime.event_files import Events, Positions, read_job
from airflow_torchx.runtime.folder_reader import Files, read_job_files
from airflow_torchx.runtime.job_root import JobRoot, TaskFolder
from airflow_torchx.runtime.plan import Plan, role_to_build_for
from airflow_torchx.runtime.record import JobFolder, Manifest, Record
from airflow_torchx.runtime.text import to_bytes
from airflow_torchx.transport.runtime_zip import runtime

_UNWRITABLE = (EACCES, EPERM, EROFS, ENOTDIR, EEXIST, ENOENT)
_LOCK_SECONDS = 300
_MAX_REQUEST_BYTES = 8 << 20
#: The limit on several jobs' logs in one answer. After an outage, a thousand jobs may each have a megabyte waiting.
_MAX_BATCH_BYTES = 32 << 20
#: How many jobs stay cached besides those being polled. A triggerer or an API server keeps one store for months.
_MAX_IDLE_JOBS = 1024


@dataclass(slots=True)
class _CachedJob:
    """What was last read of a job's folder, so that polling an unchanged job costs next to nothing."""

    folder: JobFolder
    manifest: Manifest
    #: The record of a job that had not ended, and the stamp that changes when the record does.
    record: Record | None = None
    stamp: str | None = None
    elements: EndedElements = field(default_factory=EndedElements)

    def observation(self) -> Observation:
        claimed_by = self.record["scheduler_id"] if self.record else None
        return Observation(
            manifest=self.manifest,
            record=self.record,
            scheduler_id=claimed_by,
            claimed_by=claimed_by,
            job_dir=self.folder.path,
        )


class DiskJobStore(JobStore[Sequence[SchedulerState]]):
    def __init__(self, host: SubmitHost) -> None:
        self.host = host
        #: The root that new jobs go to, and the connection's own, which has a link to each of them.
        self.roots = [host.cluster.job_root, host.cluster.index_root]
        self._cache: dict[str, _CachedJob] = {}

    @cached_property
    def _expanded_roots(self) -> list[JobRoot]:
        return [JobRoot(self.host.expand(root)) for root in dict.fromkeys(self.roots)]

    @property
    def root(self) -> JobRoot:
        return self._expanded_roots[0]

    def open_folder(self, app_id: str) -> JobFolder:
        """Return the folder of a job that is about to be submitted, creating it if need be."""
        try:
            return JobFolder(self.host.call(remote_ops.open_job, self.roots, app_id))
        except ClusterUnreachable as error:
            if getattr(error.__cause__, "errno", None) not in _UNWRITABLE:
                raise
            remedy = "name a folder that this user can write and all nodes share"
            raise InvalidJob(f'cfg["job_root"]={self.roots[0]!r} is not writable {error}; {remedy}') from None

    @contextmanager
    def submit_lock(self, app_id: str) -> Iterator[None]:
        path, owner, deadline = self.open_folder(app_id).submitting, uuid4().hex, time.monotonic() + _LOCK_SECONDS
        try:
            while not self.host.call(remote_ops.lock, path, owner) and time.monotonic() < deadline:
                time.sleep(0.1)
            yield
        finally:
            with suppress(ClusterUnreachable):  # The lock ends with the connection.
                self.host.call(remote_ops.unlock, owner)

    @contextmanager
    def staged(self, job: JobSpec, plan: Plan, folder: JobFolder, request: str) -> Iterator[None]:
        """Write the files that a job needs in order to start. They are deleted again if the block refuses the job."""
        for name, listed in job.inputs.items():
            InputUpload(self.host, folder, name, listed).send()
        root = JobRoot.of(folder.path)
        shared: dict[str, Callable[[], bytes]] = {root.runtime(runtime().digest): lambda: runtime().data}
        if job.workspace:
            shared[root.workspace(job.workspace.digest)] = job.workspace.archive
        if requirements := plan["requirements"]:
            shared[requirements["uv"]] = uv_program
        files = {path: shared[path]() for path in self.host.call(remote_ops.missing_paths, list(shared))}
        files[folder.request] = to_bytes(request)
        manifest = make_manifest(job, plan, root)
        indexes = self._latest_job_files(job.labels[TASK_LABEL]) if TASK_LABEL in job.labels else []
        manifest["uses"] += indexes
        files[folder.manifest] = json.dumps(manifest).encode()
        files |= dict.fromkeys(indexes[:1], plan["app_id"].encode())
        try:
            if role := role_to_build_for(plan):
                build_and_stage(self.host, folder, plan, role, files)
            else:
                self.host.call(remote_ops.stage, folder.path, plan, files)
            for index in indexes[1:]:
                with suppress(ClusterUnreachable, DiskFull):  # The connection's own root may be read-only, or full.
                    self.host.call(remote_ops.write, {index: plan["app_id"].encode()})
            yield
        except (InvalidJob, DiskFull):
            with suppress(ClusterUnreachable):
                self.host.call(remote_ops.unstage, folder.path)
            raise

    def elements_to_run(self, folder: JobFolder, plan: Plan, indices: Sequence[int]) -> list[int]:
        """Return those of an array's elements that have not succeeded in the task's earlier jobs."""
        task = TaskFolder(posixpath.dirname(plan["private_dir"]))
        return self.host.call(carry_over, folder.path, task.elements, list(indices))

    def rewrite_request(self, folder: JobFolder, request: str) -> None:
        """Store the request that the scheduler took in the end. The job is queued, so this must not fail it."""
        with suppress(ClusterUnreachable, DiskFull):
            self.host.call(remote_ops.write, {folder.request: to_bytes(request)})

    def write_receipt(self, folder: JobFolder, scheduler_id: str) -> None:
        with suppress(ClusterUnreachable, DiskFull):  # The job can be found by its name too.
            self.host.call(remote_ops.write, {folder.receipt: scheduler_id.encode()})

    def withdraw(self, app_id: str, why: str) -> None:
        folder = JobFolder(self.host.call(remote_ops.open_job, self.roots, app_id))
        self.host.call(remote_ops.write, {folder.withdrawn: why.encode()}, replace=False)

    def bar_start(self, app_id: str) -> bool:
        # Only the first to write the claim gets it, so either the job's leader has it or no leader ever will.
        claim = JobFolder(self.host.call(remote_ops.open_job, self.roots, app_id)).claim
        self.host.call(remote_ops.write, {claim: record.UNCLAIMABLE.encode()}, replace=False)
        return self.host.call(atomic_files.read, claim) == record.UNCLAIMABLE

    def remove_secrets(self, finished: Sequence[Observation]) -> None:
        if paths := [job.job_dir for job in finished if job.job_dir and job.has_plan]:
            with suppress(*OUTAGES):
                self.host.call(secret_files.remove_secrets_of, paths)

    def read_records(
        self, app_ids: Sequence[str], listed: Mapping[str, Sequence[SchedulerState]]
    ) -> dict[str, Observation]:
        if len(self._cache) > len(app_ids) + _MAX_IDLE_JOBS:
            self._cache = self._cached(app_ids)
        live = {name: jobs[0].state for name, jobs in listed.items() if len(jobs) == 1 and jobs[0].state not in ENDED}
        return self._read_folders(app_ids, live, listed)

    def look_up(self, app_id: str) -> Observation:
        self._cache.pop(app_id, None)
        return self._read_folders([app_id], {})[app_id]

    def read_logs(self, ranges: Sequence[LogRange]) -> list[LogChunk]:
        jobs = self._find([each.app_id for each in ranges])
        wanted = [
            (jobs[app_id].folder.stream(replica, stream) if app_id in jobs else "", offset, limit, newest)
            for app_id, replica, offset, limit, stream, newest in ranges
        ]
        budget = _MAX_BATCH_BYTES if len(jobs) > 1 else sys.maxsize
        return [LogChunk(*chunk) for chunk in self.host.call(remote_ops.read, wanted, budget)] if wanted else []

    def read_events(self, app_id: str, positions: Positions, *, search: bool, ended: bool) -> Events:
        if job := self._find([app_id]).get(app_id):
            return self.host.call(read_job, job.folder.path, positions, search, ended)
        return Events(data=b"", positions=positions, behind=False)

    def manifests(self, app_ids: Sequence[str] | None = None) -> list[Manifest]:
        app_ids = self.host.call(remote_ops.list_jobs, self.roots) if app_ids is None else app_ids
        found = [job.manifest for job in self._find(app_ids, skip_unreadable=True).values()]
        return [each for each in found if each["scheduler"] == self.host.cluster.scheduler]  # Schedulers share roots.

    def file_source(self, app_id: str, find_hosts: Callable[[], set[str]]) -> DiskFileSource:
        return DiskFileSource(self.host)

    def latest_job(self, task: str) -> Manifest | None:
        app_ids = [self._read_if_permitted(path) for path in self._latest_job_files(task)]
        found = self._find([app_id for app_id in app_ids if app_id and is_ours(app_id)])
        return newest_job(self.manifests(list(found)), task)

    def request(self, app_id: str) -> str | None:
        if not self.manifests([app_id]):
            return None
        path = self._find([app_id])[app_id].folder.request
        ((_, data, _),) = self.host.call(remote_ops.read, [(path, 0, _MAX_REQUEST_BYTES, False)])
        return data.decode(errors="replace")

    def _latest_job_files(self, task: str) -> list[str]:
        """Return the files that name a task's newest job. One is in the connection's root, which does not move."""
        return [root.task(app_id_of(task)).latest_job for root in self._expanded_roots]

    def _read_if_permitted(self, path: str) -> str | None:
        try:
            return self.host.call(atomic_files.read, path)
        except ClusterUnreachable as error:
            if not isinstance(error.__cause__, PermissionError):  # A root may lie in a home that is closed to the user.
                raise
            return None

    def _cached(self, app_ids: Sequence[str]) -> dict[str, _CachedJob]:
        return {app_id: job for app_id in app_ids if (job := self._cache.get(app_id))}

    def _find(self, app_ids: Sequence[str], *, skip_unreadable: bool = False) -> dict[str, _CachedJob]:
        """Return those of the jobs that were submitted. A folder that cannot be read is an outage."""
        for app_id, job in self._read_folders([each for each in app_ids if each not in self._cache], {}).items():
            if job.fault and job.job_dir and app_id not in self._cache and not skip_unreadable:
                raise ClusterUnreachable(job.fault)
        return self._cached(app_ids)

    def _read_folders(
        self,
        app_ids: Sequence[str],
        live: Mapping[str, AppState],
        listed: Mapping[str, Sequence[SchedulerState]] | None = None,
    ) -> dict[str, Observation]:
        """Read the folders in one round trip. That of a ``live`` job is read only if its record has changed.

        :param listed: The scheduler's listing. Without it, the elements of arrays are not read.
        """
        cached = self._cached(app_ids)
        paths = {each: cached[each].folder.path if each in cached else None for each in app_ids if is_ours(each)}
        stamps = {each: stamp for each in live if each in cached and (stamp := cached[each].stamp) is not None}
        pending = [app_id for app_id, state in live.items() if state == AppState.PENDING]
        arrays = None if listed is None else self._elements_to_skip(app_ids, listed)
        found = self.host.call(read_job_files, self.roots, paths, stamps, pending, arrays) if paths else {}

        def observation(app_id: str) -> Observation:
            if app_id in found:
                return self._parse(app_id, found[app_id], (listed or {}).get(app_id, ()))
            return cached[app_id].observation() if app_id in cached else Observation(foreign=True)

        return {app_id: observation(app_id) for app_id in app_ids}

    def _elements_to_skip(
        self, app_ids: Sequence[str], listed: Mapping[str, Sequence[SchedulerState]]
    ) -> dict[str, list[int]]:
        """Return the elements that need no reading, for each live job that is an array or is not known yet."""
        cached = self._cached(app_ids)
        arrays = {
            each: listed.get(each, ()) for each in app_ids if each not in cached or cached[each].manifest.get("array")
        }
        return {
            each: cached[each].elements.to_skip(arrays[each]) if each in cached else [] for each in live_jobs(arrays)
        }

    def _parse(self, app_id: str, files: Files, rows: Sequence[SchedulerState]) -> Observation:
        job = Observation(job_dir=files["path"], withdrawn=files["withdrawn"], fault=files["fault"])
        job.certain, job.has_plan, job.waited = files["idle"] > ABANDONED, files["has_plan"], files["waited"]
        if not files["path"]:  # The folder was deleted, if it ever existed.
            self._cache.pop(app_id, None)
        try:
            if files["path"] and files["manifest"]:
                self._cache[app_id] = _CachedJob(JobFolder(files["path"]), record.decode(files["manifest"]))
            job.record = record.decode(files["record"]) if files["record"] else None
        except ValueError as error:
            job.fault = f"the record in {files['path']} cannot be read: {error}"
        job.claimed_by = job.record["scheduler_id"] if job.record else files["claim"]
        job.scheduler_id = job.claimed_by or files["receipt"]
        if cached := self._cache.get(app_id):
            job.manifest = cached.manifest
            reusable = not job.fault and (not job.record["ended"] if job.record else not files["claim"])
            if array := cached.manifest.get("array"):
                reusable = False
                if files["array"]:
                    cached.elements.observe(job, array["indices"], files["array"], rows)
            cached.record, cached.stamp = (job.record, files["stamp"]) if reusable else (None, None)
        return job
