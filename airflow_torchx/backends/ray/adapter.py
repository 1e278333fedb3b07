"""The ``ray`` scheduler."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import cast

from torchx.specs import AppState

from airflow_torchx.backends.adapter import Adapter
from airflow_torchx.backends.client import LogChunk, LogRange
from airflow_torchx.backends.containers import announce
from airflow_torchx.backends.ray import foreign, job_file_reader
from airflow_torchx.backends.ray.dashboard import Dashboard, RayJob, Refused
from airflow_torchx.backends.ray.gc import Collector
from airflow_torchx.backends.ray.job_file_reader import Copy
from airflow_torchx.backends.ray.options import RayOptions
from airflow_torchx.backends.ray.request import (
    GRACE,
    MANIFEST,
    PARCEL,
    WITHDRAWN,
    Request,
    make_request,
    manifest_in,
    tombstone,
)
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import app_id_of
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.verdict import ABANDONED, Observation, SchedulerState
from airflow_torchx.runtime import cause
from airflow_torchx.runtime.ray.job_files import job_file
from airflow_torchx.runtime.record import Event, Manifest, Record

log = logging.getLogger(__name__)

_STATES = {
    "PENDING": AppState.PENDING,
    "RUNNING": AppState.RUNNING,
    "SUCCEEDED": AppState.SUCCEEDED,
    "FAILED": AppState.FAILED,
    "STOPPED": AppState.CANCELLED,
}
_STOP_TRIES = 20
#: Seconds until replicas whose driver's node went silent are dead, under Ray's default health checks.
_CUT_OFF = 80
#: Seconds for which a job that nobody asks about is remembered. A triggerer keeps one adapter for months.
_REMEMBER = 3600


class RayScheduler(Adapter):
    options_type = RayOptions

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._options = cast(RayOptions, cluster.options)
        self._copies: dict[str, Copy] = {}
        self._driver_logs: dict[str, foreign.DriverLog] = {}

    @cached_property
    def _dashboard(self) -> Dashboard:
        return Dashboard(self.cluster, self._options.dashboard_address)

    def preview(self, job: JobSpec, key: str) -> str:
        request = self._request(job, key)
        announce(
            job.app.roles, self._options, remedy='run Ray in that image, or use cfg["requirements"]', devices=False
        )
        if self._options.inherit_env:
            log.warning('cfg["inherit_env"] is not used: on Ray, a job inherits from its nodes; pass values in env')
        return request.parcel["request"]

    def read(self, slices: Sequence[LogRange]) -> list[LogChunk]:
        app_ids = {part.app_id for part in slices}
        started = {app_id for app_id in app_ids if app_id in self._copies and self._copies[app_id].node}
        if unknown := app_ids - started - self._driver_logs.keys():
            self.observe(list(unknown))
        copies = {app_id: self._copies[app_id] for app_id in app_ids if app_id in self._copies}
        for part in slices:
            if part.stream != "combined" and part.app_id in copies:  # Only the state has the other streams' sizes.
                copies[part.app_id].outdated = True
        job_file_reader.refresh(self._dashboard, copies.values(), unless_fresh=True)
        return job_file_reader.in_parallel(self._read, slices)

    def manifests(self, app_ids: Sequence[str] | None = None) -> list[Manifest]:
        jobs = self._dashboard.jobs(app_ids).values()
        return [self._copy_of(job).manifest for job in jobs if MANIFEST in job.metadata]

    def request(self, app_id: str) -> str | None:
        job = self._dashboard.jobs([app_id]).get(app_id)
        if not (job and job.node and MANIFEST in job.metadata):
            return None
        text = self._dashboard.file(job.node, job_file(app_id, "request.txt"))
        return text.decode(errors="replace") if text else None

    def collector(self) -> Collector:
        return Collector(self._dashboard, [self.cluster.job_root, self.cluster.index_root], self._options.ray_python)

    def _request(self, job: JobSpec, key: str) -> Request:
        return make_request(job, key, self.handle(app_id_of(key)), self.cluster.job_root, self._options)

    def _look_up(self, app_id: str) -> Observation:
        with _refusing():
            job = self._dashboard.jobs([app_id]).get(app_id)
        withdrawn = job.metadata.get(WITHDRAWN) if job else None
        return Observation(withdrawn=withdrawn, scheduler_id=job.id if job and not withdrawn else None)

    def _enqueue(self, job: JobSpec, key: str) -> str:
        request, dashboard = self._request(job, key), self._dashboard
        parcel = request.submission["metadata"][PARCEL]
        with _refusing():
            for package, pack in request.packages.items():
                if not dashboard.hold(package):
                    dashboard.upload(package, pack(), "the workspace" if job.workspace else "the job")
            dashboard.upload(parcel, json.dumps(request.parcel).encode(), "the job")
            try:
                if not dashboard.submit(request.submission):
                    self._let_expire(parcel)
            except Refused:
                self._let_expire(parcel)
                raise
        return app_id_of(key)

    def _withdraw(self, app_id: str, why: str) -> None:
        job = self._dashboard.jobs([app_id]).get(app_id)
        if job is None:
            self._dashboard.submit(tombstone(app_id, why))
        elif PARCEL in job.metadata:
            self._let_expire(job.metadata[PARCEL])

    def _kill(self, app_id: str) -> None:
        # Ray drops the order, without a word, in the moment after it has taken a submission.
        for _ in range(_STOP_TRIES):
            job = self._dashboard.jobs([app_id]).get(app_id)
            if not job or WITHDRAWN in job.metadata or job.ended or self._dashboard.stop(job.id):
                return
            time.sleep(0.25)

    def _let_expire(self, parcel: str) -> None:
        """A parcel holds secrets, and no driver may come for it. Once a package was asked for, Ray clears it away."""
        with suppress(ClusterUnreachable):
            self._dashboard.hold(parcel)

    def _erase_parcel(self, job: RayJob, copy: Copy) -> None:
        """Empty the parcel of a driver that was killed, and so could not delete it. Ray's API deletes no package."""
        record = copy.state["record"] if copy.state else None
        if (job.ended or copy.gone) and not copy.parcel_erased and not (record and record["ended"]):
            with suppress(ClusterUnreachable):
                if self._dashboard.hold(job.metadata[PARCEL]):
                    self._dashboard.upload(job.metadata[PARCEL], b"", "the job")
                copy.parcel_erased = True

    def observe(self, app_ids: Sequence[str]) -> dict[str, Observation]:
        jobs = self._dashboard.jobs(app_ids)
        ours, now = {}, time.monotonic()
        for app_id in app_ids:
            job = jobs.get(app_id)
            if job and MANIFEST in job.metadata:
                copy = ours[app_id] = self._copy_of(job)
                copy.node, copy.ended, copy.asked = job.node, job.ended, now
                copy.gone = copy.gone and copy.ended
            elif app_id in self._copies:
                self._copies[app_id].gone, self._copies[app_id].asked = True, now
        for app_id, copy in list(self._copies.items()):  # The page's other threads may be adding to it.
            if now >= copy.asked + _REMEMBER:
                self._copies.pop(app_id, None)
        job_file_reader.refresh(self._dashboard, ours.values())
        for app_id, copy in ours.items():
            self._erase_parcel(jobs[app_id], copy)
        return {app_id: self._observation(app_id, jobs.get(app_id)) for app_id in app_ids}

    def _observation(self, app_id: str, job: RayJob | None) -> Observation:
        copy = self._copies.get(app_id)
        seen = Observation(withdrawn=job.metadata.get(WITHDRAWN) if job else None)
        if copy:
            seen.manifest, seen.scheduler_id, seen.fault = copy.manifest, app_id, None if copy.gone else copy.fault
            if state := copy.state:
                copy.manifest["checkpoint_dir"] = state["checkpoint_dir"]
                seen.job_dir, seen.record = state["job_dir"], _with_notice(state["record"], copy.gone)
        if not job or seen.withdrawn:
            self._driver_logs.pop(app_id, None)
        elif copy:
            seen.word, seen.certain = _word_of_ours(job, copy), True
        else:
            seen.word, seen.foreign = _word(job), True
            seen.manifest = foreign.manifest_of(job, seen.word.state.name)
            if job.node and app_id not in self._driver_logs:
                self._driver_logs[app_id] = foreign.DriverLog(self._dashboard, job.node, job.id)
        return seen

    def _copy_of(self, job: RayJob) -> Copy:
        copy = self._copies.get(job.id)
        if not copy or copy.node not in (None, job.node):  # After a restart of the head, the id may be used again.
            try:
                copy = self._copies[job.id] = Copy(manifest_in(job.metadata), job.node)
            except ValueError as error:
                raise ClusterUnreachable(f"the manifest of {job.id} cannot be read: {error}") from None
        return copy

    def _read(self, part: LogRange) -> LogChunk:
        source = self._copies.get(part.app_id) or self._driver_logs.get(part.app_id)
        if not (source and source.node):
            return LogChunk(part.offset, b"", 0)
        try:
            return (
                job_file_reader.read(self._dashboard, source, part) if isinstance(source, Copy) else source.read(part)
            )
        except ClusterUnreachable:
            if self._dashboard.is_alive(source.node):
                raise
            return job_file_reader.missing(part)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise InvalidJob(str(refusal)) from None


def _word(job: RayJob) -> SchedulerState:
    state = _STATES.get(job.status, AppState.UNKNOWN)
    if state == AppState.CANCELLED:
        return SchedulerState(job.id, state, "the job was stopped", "cancelled")
    if state == AppState.FAILED and job.exit_code:
        # After its first line, Ray's message is the end of the driver's log.
        reason = cause.explain(job.exit_code, job.message.partition("\n")[2], "")["message"]
        return SchedulerState(job.id, state, reason, exit_code=job.exit_code)
    return SchedulerState(job.id, state, " ".join(job.message.split())[:1000] if state != AppState.RUNNING else "")


def _word_of_ours(job: RayJob, copy: Copy) -> SchedulerState:
    word, record = _word(job), copy.state["record"] if copy.state else None
    if not (copy.ended or copy.gone):
        waiting = copy.state["waiting"] if copy.state else "the driver is starting"
        return SchedulerState(job.id, AppState.RUNNING) if record else SchedulerState(job.id, AppState.PENDING, waiting)
    if not copy.ended:  # After a restart with GCS fault tolerance, Ray goes on listing the dead driver as running.
        word = SchedulerState(job.id, AppState.FAILED)
    if record and record["ended"]:
        return word._replace(kind=None)  # The outcome stands, even if a stop came right after it.
    # Replicas that lose their driver have their grace period yet, and no new job may start beside them.
    settle = float(job.metadata[GRACE]) if record else 0.0
    if copy.gone and word.state == AppState.FAILED and job.exit_code is None:
        word = word._replace(kind="node_failure", reason="the node of the job's driver went down")
        settle = max(float(job.metadata[GRACE]), _CUT_OFF)
    long_over = job.ended_at and time.time() - job.ended_at > settle + ABANDONED
    return word if long_over else word._replace(settle=settle)


def _with_notice(record: Record | None, gone: bool) -> Record | None:
    """Add to the job's story what a dead node took with it."""
    if not record or not (record["ended"] or gone):  # Readers count the events, so ours must come after the last.
        return record
    error, notices = record["error"], []
    if error and error["kind"] == "node_failure":
        notices.append(f"Any output that {error['host']} had not sent yet is missing")
    if gone:
        notices.append(job_file_reader.MISSING)
    return Record(**{**record, "events": [*record["events"], *(Event(time=time.time(), text=n) for n in notices)]})
