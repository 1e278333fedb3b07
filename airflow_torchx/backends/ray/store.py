"""The job store on Ray, which has no shared disk: packages go in through the dashboard, and files come out."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import cast

from airflow_torchx.backends.base import JobStore
from airflow_torchx.backends.cluster_client import LogChunk, LogRange
from airflow_torchx.backends.ray import external_jobs, job_file_reader
from airflow_torchx.backends.ray.dashboard import Dashboard, RayJob, Refused
from airflow_torchx.backends.ray.file_source import RayFileSource
from airflow_torchx.backends.ray.gc import Collector
from airflow_torchx.backends.ray.job_file_reader import CachedJob
from airflow_torchx.backends.ray.node_calls import NodeCalls
from airflow_torchx.backends.ray.options import RayOptions
from airflow_torchx.backends.ray.request import DRIVER_CONFIG, MANIFEST, WITHDRAWN, Request, manifest_in, tombstone
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.verdict import Observation
from airflow_torchx.runtime.event_files import Events, Position, Positions
from airflow_torchx.runtime.ray.job_files import job_file
from airflow_torchx.runtime.record import Event, Manifest, Record, replica_name

#: Seconds for which a job that nobody asks about stays cached. A triggerer keeps one store for months.
_REMEMBER = 3600
#: How the driver's reasons for waiting begin once the job has its resources.
_RESERVED = ("installing the requirements", "the replicas are starting")
_EVENTS_PAGE = 1 << 20


class RayJobStore(JobStore[RayJob]):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._options = cluster, cast(RayOptions, cluster.options)
        #: What has been read of each of our jobs' published files.
        self.cache: dict[str, CachedJob] = {}
        self._driver_logs: dict[str, external_jobs.DriverLog] = {}

    @cached_property
    def dashboard(self) -> Dashboard:
        return Dashboard(self._cluster, self._options.dashboard_address)

    def upload(self, job: JobSpec, request: Request) -> None:
        """Upload the packages that a job needs in order to start."""
        for package, pack in request.packages.items():
            if not self.dashboard.pin_package(package):
                self.dashboard.upload(package, pack(), "the workspace" if job.workspace else "the job")
        config = json.dumps(request.driver_config).encode()
        self.dashboard.upload(request.submission["metadata"][DRIVER_CONFIG], config, "the job")

    def let_expire(self, metadata: Mapping[str, str]) -> None:
        """Have Ray delete the package with a job's secrets, as no driver may come for it.

        Ray deletes a package some time after it was last asked for.
        """
        with suppress(ClusterUnreachable):
            self.dashboard.pin_package(metadata[DRIVER_CONFIG])

    def withdraw(self, app_id: str, why: str) -> None:
        job = self.dashboard.jobs([app_id]).get(app_id)
        if job is None:
            self.dashboard.submit(tombstone(app_id, why))
        elif DRIVER_CONFIG in job.metadata:
            self.let_expire(job.metadata)

    def bar_start(self, app_id: str) -> bool:
        # Ray cannot stop a job on a condition. To narrow the race, one that has its resources counts as started.
        self.read_records([app_id], self.dashboard.jobs([app_id]))
        state = self.cache[app_id].state if app_id in self.cache else None
        if not state:
            return True
        replicas = state["record"]["replicas"] if state["record"] else []
        return not (state["waiting"].startswith(_RESERVED) or any(replica["host"] for replica in replicas))

    def look_up(self, app_id: str) -> Observation:
        try:
            job = self.dashboard.jobs([app_id]).get(app_id)
        except Refused as refusal:
            raise InvalidJob(str(refusal)) from None
        withdrawn = job.metadata.get(WITHDRAWN) if job else None
        return Observation(withdrawn=withdrawn, scheduler_id=job.id if job and not withdrawn else None)

    def read_records(self, app_ids: Sequence[str], listed: Mapping[str, RayJob]) -> dict[str, Observation]:
        ours, now = {}, time.monotonic()
        for app_id in app_ids:
            job = listed.get(app_id)
            if job and MANIFEST in job.metadata:
                cached = ours[app_id] = self._cached(job)
                cached.node, cached.ended, cached.asked_at = job.node, job.ended, now
                cached.gone = cached.gone and cached.ended
            elif app_id in self.cache:
                self.cache[app_id].gone, self.cache[app_id].asked_at = True, now
        for app_id, cached in list(self.cache.items()):  # The page's other threads may be adding to it.
            if now >= cached.asked_at + _REMEMBER:
                self.cache.pop(app_id, None)
        job_file_reader.refresh(self.dashboard, ours.values())
        for app_id, cached in ours.items():
            self._erase_secrets(listed[app_id], cached)
        return {app_id: self._observation(app_id, listed.get(app_id)) for app_id in app_ids}

    def read_logs(self, ranges: Sequence[LogRange]) -> list[LogChunk]:
        app_ids = {part.app_id for part in ranges}
        started = {app_id for app_id in app_ids if app_id in self.cache and self.cache[app_id].node}
        if unknown := list(app_ids - started - self._driver_logs.keys()):
            self.read_records(unknown, self.dashboard.jobs(unknown))
        jobs = {app_id: self.cache[app_id] for app_id in app_ids if app_id in self.cache}
        for part in ranges:
            if part.stream != "combined" and part.app_id in jobs:  # Only the state has the other streams' sizes.
                jobs[part.app_id].outdated = True
        job_file_reader.refresh(self.dashboard, jobs.values(), unless_fresh=True)
        return job_file_reader.in_parallel(self._read, ranges)

    def read_events(self, app_id: str, positions: Positions, *, search: bool, ended: bool) -> Events:
        """Read the events that each role's first replica has relayed. The positions are those replicas'."""
        if not positions:
            roles = {each["role"] for manifest in self.manifests([app_id]) for each in manifest["replicas"]}
            positions = {replica_name(role, 0): Position(run="", offset=0) for role in sorted(roles)}
        ranges = [LogRange(app_id, name, at["offset"], _EVENTS_PAGE, "events") for name, at in positions.items()]
        events = Events(data=b"", positions={}, behind=False)
        for name, chunk in zip(positions, self.read_logs(ranges), strict=True):
            lines = chunk.data[: chunk.data.rfind(b"\n") + 1]
            events["data"] += lines
            events["positions"][name] = Position(run="", offset=chunk.start + len(lines))
            events["behind"] |= bool(lines) and chunk.end < chunk.size
        return events

    def manifests(self, app_ids: Sequence[str] | None = None) -> list[Manifest]:
        jobs = self.dashboard.jobs(app_ids).values()
        return [self._cached(job).manifest for job in jobs if MANIFEST in job.metadata]

    def request(self, app_id: str) -> str | None:
        job = self.dashboard.jobs([app_id]).get(app_id)
        if not (job and job.node and MANIFEST in job.metadata):
            return None
        text = self.dashboard.file(job.node, job_file(app_id, "request.txt"))
        return text.decode(errors="replace") if text else None

    def collector(self) -> Collector:
        return Collector(self._node_calls, [self._cluster.job_root, self._cluster.index_root])

    def file_source(self, app_id: str, find_hosts: Callable[[], set[str]]) -> RayFileSource:
        return RayFileSource(self._node_calls, app_id, find_hosts)

    @property
    def _node_calls(self) -> NodeCalls:
        return NodeCalls(self.dashboard, self._options.ray_python)

    def _erase_secrets(self, job: RayJob, cached: CachedJob) -> None:
        """Empty the package with the secrets of a driver that was killed. Ray's API cannot delete a package."""
        record = cached.state["record"] if cached.state else None
        if (job.ended or cached.gone) and not cached.config_erased and not (record and record["ended"]):
            with suppress(ClusterUnreachable):
                if self.dashboard.pin_package(job.metadata[DRIVER_CONFIG]):
                    self.dashboard.upload(job.metadata[DRIVER_CONFIG], b"", "the job")
                cached.config_erased = True

    def _observation(self, app_id: str, job: RayJob | None) -> Observation:
        cached = self.cache.get(app_id)
        observed = Observation(withdrawn=job.metadata.get(WITHDRAWN) if job else None)
        if cached:
            observed.manifest, observed.scheduler_id = cached.manifest, app_id
            observed.fault = None if cached.gone else cached.fault
            if state := cached.state:
                cached.manifest["checkpoint_dir"] = state["checkpoint_dir"]
                observed.job_dir, observed.record = state["job_dir"], _with_notice(state["record"], cached.gone)
            never_started = not cached.gone and (not observed.record or observed.record.get("usage") == [])
            if never_started and job and job.ended_at and job.submitted_at and (state or not job.node):
                observed.waited = job.ended_at - job.submitted_at
        if not job or observed.withdrawn:
            self._driver_logs.pop(app_id, None)
        elif not cached:
            observed.foreign = True
            if job.node and app_id not in self._driver_logs:
                self._driver_logs[app_id] = external_jobs.DriverLog(self.dashboard, job.node, job.id)
        return observed

    def _cached(self, job: RayJob) -> CachedJob:
        cached = self.cache.get(job.id)
        if not cached or cached.node not in (None, job.node):  # After a restart of the head, the id may be used again.
            try:
                cached = self.cache[job.id] = CachedJob(manifest_in(job.metadata), job.node)
            except ValueError as error:
                raise ClusterUnreachable(f"the manifest of {job.id} cannot be read: {error}") from None
        return cached

    def _read(self, part: LogRange) -> LogChunk:
        source = self.cache.get(part.app_id) or self._driver_logs.get(part.app_id)
        if not (source and source.node):
            return LogChunk(part.offset, b"", 0)
        try:
            if isinstance(source, CachedJob):
                return job_file_reader.read(self.dashboard, source, part)
            return source.read(part)
        except ClusterUnreachable:
            if self.dashboard.is_alive(source.node):
                raise
            return job_file_reader.missing(part)


def _with_notice(record: Record | None, gone: bool) -> Record | None:
    """Return the record with an event for any output that was lost with a dead node."""
    if not record or not (record["ended"] or gone):  # Readers count the events, so ours must come after the last.
        return record
    error, notices = record["error"], []
    if error and error["kind"] == "node_failure" and not error["exit_code"]:
        notices.append(f"Any output that {error['host']} had not sent yet is missing")
    if gone:
        notices.append(job_file_reader.MISSING)
    return Record(**{**record, "events": [*record["events"], *(Event(time=time.time(), text=n) for n in notices)]})
