"""The policy that our schedulers share: submit once, judge, stop. Each supplies only the primitives."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from torchx.specs import AppState

from airflow_torchx.backends.client import Submission
from airflow_torchx.backends.outage import retry_during_outage
from airflow_torchx.backends.torchx_face import TorchXFace
from airflow_torchx.exceptions import ClusterUnreachable, DiskFull, InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import app_id_of, is_ours
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.status import JobStatus, headline
from airflow_torchx.models.verdict import Observation, judge
from airflow_torchx.runtime.record import CANCELLED, REVOKED

_LIVE = (AppState.PENDING, AppState.RUNNING)


class Adapter(TorchXFace):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        #: For each ending that is in doubt: whether its key was withdrawn, and since when both have been so.
        self._doubts: dict[str, tuple[str | None, float]] = {}
        #: The last batch's live jobs. Most look the same in the next.
        self._live: dict[str, tuple[Observation, JobStatus]] = {}

    @abstractmethod
    def _enqueue(self, job: JobSpec, key: str) -> str:
        """Leave the plan where the job will find it, queue the job under its app id, and return the scheduler's id.

        Raise ``InvalidJob`` or ``DiskFull`` only if nothing was queued, and ``ClusterUnreachable`` in doubt.
        """

    @abstractmethod
    def observe(self, app_ids: Sequence[str]) -> dict[str, Observation]:
        """Ask the scheduler, then read the records, each in one batch."""

    @abstractmethod
    def _withdraw(self, app_id: str, why: str) -> None:
        """Leave word that the key's program must not run. The first word stands."""

    @abstractmethod
    def _kill(self, app_id: str) -> None:
        """Have the scheduler end every job of this name. It is no error if there is none."""

    def _look_up(self, app_id: str) -> Observation:
        """Look for the key's job just before queueing one."""
        return self.observe([app_id])[app_id]

    def _exclusively(self, app_id: str) -> AbstractContextManager[object]:
        """Keep other submitters of this key waiting. It only saves a place in the queue: the claim is the guarantee."""
        return nullcontext()

    def _remove_secrets(self, ended: Sequence[Observation]) -> None:
        """Delete the secrets of jobs that have ended. It never raises."""

    def app_id_for(self, key: str) -> str:
        return app_id_of(key)

    def start(self, job: JobSpec, key: str) -> Submission:
        app_id = app_id_of(key)
        self.preview(job, key)  # A job that cannot be honoured is refused before it leaves a trace.
        sent = False

        def submit_or_adopt() -> Submission:
            nonlocal sent
            with self._exclusively(app_id):
                seen = self._look_up(app_id)
                if seen.fault:
                    raise ClusterUnreachable(seen.fault)
                scheduler_id = seen.word.scheduler_id if seen.word else seen.scheduler_id
                if scheduler_id or seen.withdrawn:
                    return Submission(app_id, scheduler_id, adopted=not sent)
                in_doubt, sent = sent, True
                try:
                    return Submission(app_id, self._enqueue(job, key), adopted=False)
                except (InvalidJob, DiskFull):
                    if in_doubt:  # The submission that got no answer may land yet.
                        self._withdraw(app_id, REVOKED)
                    sent = False
                    raise

        def attempt() -> Submission:
            try:
                return submit_or_adopt()
            except (InvalidJob, DiskFull) as refusal:
                if sent:  # To the caller, a refusal means that nothing will run. That is not known yet.
                    raise ClusterUnreachable(str(refusal)) from None
                raise

        return retry_during_outage(attempt, self.cluster.options.outage_limit, first_contact=True)

    def statuses(self, app_ids: Sequence[str]) -> dict[str, JobStatus]:
        if not app_ids:
            return {}
        try:
            observations = self.observe(app_ids)
        except ClusterUnreachable:
            self._doubts.clear()  # Time in which we could not look is no evidence.
            raise
        statuses, live = {}, {}
        for app_id in app_ids:
            seen, last = observations[app_id], self._live.get(app_id)
            statuses[app_id] = status = last[1] if last and last[0] == seen else self._believe(app_id, seen)
            if status.state in _LIVE:
                live[app_id] = seen, status
        self._live = live
        self._remove_secrets([observations[app_id] for app_id, status in statuses.items() if status.ended])
        return statuses

    def stop(self, app_id: str, *, ended: bool = False) -> None:
        try:
            if is_ours(app_id):
                self._withdraw(app_id, REVOKED if ended else CANCELLED)
        except Exception:  # Not `finally`: a kill that fails must not take the place of a worker's SIGTERM or timeout.
            self._kill(app_id)
            raise
        self._kill(app_id)

    def _believe(self, app_id: str, seen: Observation) -> JobStatus:
        status, patience = judge(self.handle(app_id), seen)
        if not patience:
            self._doubts.pop(app_id, None)
            return status
        if app_id not in self._doubts or self._doubts[app_id][0] != seen.withdrawn:
            self._doubts[app_id] = seen.withdrawn, time.monotonic()
        if time.monotonic() - self._doubts[app_id][1] >= patience:
            return status
        seems = headline(status.error) if status.error else "the job ended"
        return replace(status, state=AppState.UNKNOWN, reason=f"making sure of this: {seems}", error=None)
