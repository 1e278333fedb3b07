"""The client of Ray's job API."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import cast

from torchx.specs import AppState

from airflow_torchx.backends.base import SchedulerClient
from airflow_torchx.backends.containers import warn_of_unused
from airflow_torchx.backends.ray import external_jobs
from airflow_torchx.backends.ray.dashboard import RayJob, Refused
from airflow_torchx.backends.ray.job_file_reader import CachedJob
from airflow_torchx.backends.ray.options import RayOptions
from airflow_torchx.backends.ray.request import GRACE, WITHDRAWN, Request, make_request, reservation
from airflow_torchx.backends.ray.store import RayJobStore
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import app_id_of, handle_of, is_ours
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.verdict import ABANDONED, Observation, SchedulerState
from airflow_torchx.runtime.ray import placement
from airflow_torchx.runtime.record import REVOKED
from airflow_torchx.runtime.replica import cause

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


class RayClient(SchedulerClient[RayJob]):
    options_type = RayOptions
    store: RayJobStore

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._options = cast(RayOptions, cluster.options)
        self.store = RayJobStore(cluster)

    def preview(self, job: JobSpec, key: str) -> str:
        request = self._request(job, key)
        warn_of_unused(job.app.roles, self._options, remedy="run Ray in that image, or use requirements", devices=False)
        if self._options.inherit_env:
            log.warning('cfg["inherit_env"] is not used: on Ray, a job inherits from its nodes; pass values in env')
        return request.driver_config["request"]

    def submit(self, job: JobSpec, key: str) -> str:
        request = self._request(job, key)
        try:
            self.store.dashboard.check_version()
            self.store.upload(job, request)
            self._send(request)
        except Refused as refusal:
            raise InvalidJob(str(refusal)) from None
        return app_id_of(key)

    def list_jobs(self, app_ids: Sequence[str]) -> Mapping[str, RayJob]:
        return self.store.dashboard.jobs(app_ids)

    def add_states(self, observations: Mapping[str, Observation], listed: Mapping[str, RayJob]) -> None:
        for app_id, observed in observations.items():
            job = listed.get(app_id)
            if not job or observed.withdrawn:
                # A head that restarts forgets its jobs. One is revoked only after this wait.
                observed.may_run_for = _CUT_OFF if is_ours(app_id) and observed.withdrawn != REVOKED else 0.0
                continue
            if cached := self.store.cache.get(app_id):
                observed.scheduler_state, observed.certain = _state_of_ours(job, cached), True
            else:
                observed.scheduler_state = _state(job)
                observed.manifest = external_jobs.manifest_of(job, observed.scheduler_state.state.name)

    def cancel(self, app_id: str) -> None:
        # Ray silently ignores a stop that comes just after it has taken the submission.
        for _ in range(_STOP_TRIES):
            job = self.list_jobs([app_id]).get(app_id)
            if not job or WITHDRAWN in job.metadata or job.ended or self.store.dashboard.stop(job.id):
                return
            time.sleep(0.25)

    def has_memory_for(self, job: JobSpec) -> bool:
        nodes = [placement.Node(node, "", has) for node, has in self.store.dashboard.node_resources().items()]
        return placement.fits(reservation(job, self._options)["bundles"], nodes, apart=self._options.exclusive)

    def _request(self, job: JobSpec, key: str) -> Request:
        handle = handle_of(self.cluster.scheduler, app_id_of(key))
        return make_request(job, key, handle, self.cluster.job_root, self._options)

    def _send(self, request: Request) -> None:
        try:
            if not self.store.dashboard.submit(request.submission):  # The app id has a job already.
                self.store.let_expire(request.submission["metadata"])
        except Refused:
            self.store.let_expire(request.submission["metadata"])
            raise


def _state(job: RayJob) -> SchedulerState:
    state = _STATES.get(job.status, AppState.UNKNOWN)
    if state == AppState.CANCELLED:
        return SchedulerState(job.id, state, "the job was stopped", "cancelled")
    if state == AppState.FAILED and job.exit_code:
        # After its first line, Ray's message is the end of the driver's log.
        reason = cause.explain(job.exit_code, job.message.partition("\n")[2], "")["message"]
        return SchedulerState(job.id, state, reason, exit_code=job.exit_code)
    return SchedulerState(job.id, state, " ".join(job.message.split())[:1000] if state != AppState.RUNNING else "")


def _state_of_ours(job: RayJob, cached: CachedJob) -> SchedulerState:
    reported, record = _state(job), cached.state["record"] if cached.state else None
    if not (cached.ended or cached.gone):
        waiting = cached.state["waiting"] if cached.state else "the driver is starting"
        return SchedulerState(job.id, AppState.RUNNING) if record else SchedulerState(job.id, AppState.PENDING, waiting)
    if not cached.ended:  # After a restart with GCS fault tolerance, Ray goes on listing the dead driver as running.
        reported = SchedulerState(job.id, AppState.FAILED)
    if record and record["ended"]:
        return reported._replace(kind=None)  # The outcome stands, even if a stop came right after it.
    if record:  # The record needs no shared disk, so a driver that left it unfinished did not exit by itself.
        reported = reported._replace(exit_code=None)
    # Replicas that lose their driver have their grace period yet, and no new job may start beside them.
    settle = float(job.metadata[GRACE]) if record else 0.0
    if cached.gone and reported.state == AppState.FAILED and job.exit_code is None:
        host = record["host"] if record else None
        reported = reported._replace(kind="node_failure", reason="the node of the job's driver went down", host=host)
        settle = max(float(job.metadata[GRACE]), _CUT_OFF)
    long_over = job.ended_at and time.time() - job.ended_at > settle + ABANDONED
    return reported if long_over else reported._replace(settle=settle)
