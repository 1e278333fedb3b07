"""The client of Slurm, LSF, Ray and local jobs: a scheduler and a job store, and the policy that they all share."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchx.specs import AppState

from airflow_torchx.backends.base import SchedulerClient
from airflow_torchx.backends.cluster_client import ClusterClient, LogChunk, LogRange, Submission
from airflow_torchx.backends.disk_store import DiskJobStore
from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.exceptions import ClusterUnreachable, DiskFull, InvalidJob
from airflow_torchx.models.array_verdict import judge_array
from airflow_torchx.models.handle import app_id_of, is_ours
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.status import JobStatus, headline
from airflow_torchx.models.verdict import Observation, judge, with_usage
from airflow_torchx.runtime.event_files import Events, Positions
from airflow_torchx.runtime.record import CANCELLED, REVOKED, Manifest


class NativeClient(ClusterClient):
    """Submits each key's job once, reports statuses in batches, and cancels jobs for good."""

    def __init__(self, scheduler: SchedulerClient[Any]) -> None:
        self.cluster, self.scheduler, self.store = scheduler.cluster, scheduler, scheduler.store
        #: For each ending that is not confirmed yet: its key's ``withdrawn`` marker, and when both were first seen.
        self._unconfirmed: dict[str, tuple[str | None, float]] = {}
        #: The last batch's pending and running jobs. Most of them are unchanged in the next batch.
        self._live: dict[str, tuple[Observation, JobStatus]] = {}

    def start(self, job: JobSpec, key: str) -> Submission:
        app_id = app_id_of(key)
        self.preview(job, key)  # An invalid job is refused before anything is written.
        may_be_queued = False

        def submit_or_adopt() -> Submission:
            nonlocal may_be_queued
            with self.store.submit_lock(app_id):
                found = self._find_submitted(app_id)
                if found.fault:
                    raise ClusterUnreachable(found.fault)
                scheduler_id = (found.scheduler_state or found).scheduler_id
                if scheduler_id or found.withdrawn:
                    return Submission(app_id, scheduler_id, adopted=not may_be_queued)
                sent_before, may_be_queued = may_be_queued, True
                try:
                    return Submission(app_id, self.scheduler.submit(job, key), adopted=False)
                except (InvalidJob, DiskFull):
                    if sent_before:  # The submission that got no answer may still be queued.
                        self.store.withdraw(app_id, REVOKED)
                    may_be_queued = False  # This one was refused, and any earlier one can no longer run.
                    raise

        def attempt() -> Submission:
            try:
                return submit_or_adopt()
            except (InvalidJob, DiskFull) as refusal:
                if may_be_queued:  # To the caller, a refusal means that nothing will run. That is not known yet.
                    raise ClusterUnreachable(str(refusal)) from None
                raise

        return retry_during_outage(attempt, self.cluster.options.outage_limit, first_contact=True)

    def statuses(self, app_ids: Sequence[str]) -> dict[str, JobStatus]:
        if not app_ids:
            return {}
        try:
            observations = self.observe(app_ids)
        except ClusterUnreachable:
            self._unconfirmed.clear()  # Time during an outage confirms nothing.
            raise
        statuses, live, finished = {}, {}, []
        for app_id in app_ids:
            job, last = observations[app_id], self._live.get(app_id)
            statuses[app_id] = status = last[1] if last and last[0] == job else self._confirmed_status(app_id, job)
            if status.state in (AppState.PENDING, AppState.RUNNING):
                live[app_id] = job, status
            elif status.ended and self.scheduler.cannot_run_again(job):
                finished.append(job)
        self._live = live
        self.store.remove_secrets(finished)
        return statuses

    def observe(self, app_ids: Sequence[str]) -> dict[str, Observation]:
        """Ask the scheduler and then read the records. In this order, an ended job shows its last record."""
        listed = self.scheduler.list_jobs(app_ids)
        observations = self.store.read_records(app_ids, listed)
        self.scheduler.add_states(observations, listed)
        return observations

    def stop(self, app_id: str, *, ended: bool = False) -> None:
        try:
            if is_ours(app_id):
                self.store.withdraw(app_id, REVOKED if ended else CANCELLED)
        except Exception:  # Not `finally`: a cancel that fails must not replace a worker's SIGTERM or timeout.
            self.scheduler.cancel(app_id)
            raise
        self.scheduler.cancel(app_id)

    def bar_start(self, app_id: str) -> bool:
        return self.store.bar_start(app_id)

    def counted_jobs(self) -> dict[str, bool]:
        return self.scheduler.counted_jobs()

    def app_id_for(self, key: str) -> str:
        return app_id_of(key)

    def preview(self, job: JobSpec, key: str) -> str:
        return self.scheduler.preview(job, key)

    def local_host_for(self, app_id: str) -> str | None:
        return self.scheduler.local_host_for(app_id)

    def check_host(self, app_id: str, host: str | None) -> None:
        self.scheduler.check_host(app_id, host)

    def read(self, ranges: Sequence[LogRange]) -> list[LogChunk]:
        return self.store.read_logs(ranges)

    def read_events(self, app_id: str, positions: Positions, *, search: bool, ended: bool) -> Events:
        return self.store.read_events(app_id, positions, search=search, ended=ended)

    def manifests(self, app_ids: Sequence[str] | None = None) -> list[Manifest]:
        return self.store.manifests(app_ids)

    def latest_job(self, task: str) -> Manifest | None:
        return self.store.latest_job(task)

    def request(self, app_id: str) -> str | None:
        return self.store.request(app_id)

    def _find_submitted(self, app_id: str) -> Observation:
        found = self.store.look_up(app_id)
        # The manifest is written before the job is queued. Without one, the scheduler need not be asked.
        return self.observe([app_id])[app_id] if found.manifest and not found.scheduler_id else found

    def _confirmed_status(self, app_id: str, job: Observation) -> JobStatus:
        """Return the job's status. An ending that may yet change is UNKNOWN until it has lasted long enough."""
        if job.elements:
            status, wait = judge_array(self.handle(app_id), job, self.cluster.prices)
        else:
            status, wait = judge(self.handle(app_id), job)
            status = with_usage(status, job, self.cluster.prices)
        if not wait:
            self._unconfirmed.pop(app_id, None)
            return status
        if app_id not in self._unconfirmed or self._unconfirmed[app_id][0] != job.withdrawn:
            self._unconfirmed[app_id] = job.withdrawn, time.monotonic()
        if time.monotonic() - self._unconfirmed[app_id][1] >= wait:
            return status
        ending = headline(status.error) if status.error else "the job ended"
        return replace(status, state=AppState.UNKNOWN, reason=f"making sure of this: {ending}", error=None)


def disk_store_of(client: ClusterClient) -> DiskJobStore | None:
    """Return the client's job store, if it is on a shared disk."""
    return client.store if isinstance(client, NativeClient) and isinstance(client.store, DiskJobStore) else None
