"""Submits a try's job, or adopts the one of an earlier try. The key is saved before anything is sent."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torchx.specs import AppState

from airflow_torchx.backends.cluster_client import TASK_LABEL, ClusterClient
from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.client.cancel import cancel
from airflow_torchx.exceptions import DiskFull, InvalidJob, QueueFull
from airflow_torchx.models.handle import new_key
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.status import exception_for
from airflow_torchx.runtime.record import Manifest
from airflow_torchx.task import decisions
from airflow_torchx.task.decisions import Step
from airflow_torchx.task.interface import Task
from airflow_torchx.task.job_manager import JobManager, endpoint_digest, fetch_status
from airflow_torchx.task.quarantine import Quarantine
from airflow_torchx.task.resubmitting import adjusted_for_failures
from airflow_torchx.task.state import SUBMITTER_LABEL, ClusterRef, SubmittedJob, Submitter, TaskState


class _FoundJob(NamedTuple):
    #: The greatest is the task's latest job.
    rank: tuple[float, ...]
    by: Submitter
    manifest: Manifest
    cluster: ClusterRef
    client: ClusterClient


class JobSubmitter:
    """Give a ``JobManager`` its job, after making sure that the one before it can no longer run."""

    def __init__(self, task: Task, jobs: JobManager) -> None:
        self._task, self._jobs, self._log = task, jobs, task.log

    def recover(self, clusters: Sequence[tuple[ClusterRef, ClusterClient]]) -> None:
        """Rebuild a lost task state from the task's latest job. Every cluster that may have it must answer."""
        latest = list(filter(None, (self._latest_job(number, *each) for number, each in enumerate(clusters))))
        if not latest:
            return
        _, by, manifest, cluster, client = max(latest, key=lambda found: found.rank)
        # A manifest is written before its job is queued, so the job does not count as submitted yet.
        job = SubmittedJob(
            key=by.key,
            cluster=cluster,
            lineage=by.lineage,
            try_number=by.try_info.try_number,
            handle=client.handle(manifest["app_id"]),
            fallback=by.fallback,
            storage=client.cluster.storage,
        )
        self._log(f"The task's state is gone, but the cluster has {job.name} from try {job.try_number}")
        found = TaskState(try_info=by.try_info, started=by.started, lineage=by.lineage, job=job)
        found = found.updated(checkpoints_on=by.checkpoints_on)
        if decisions.is_retry(by.try_info, self._task.try_info):
            status = fetch_status(client, manifest["app_id"])
            # Adopting a failed job would spend this try on reporting that failure again.
            if status.error and status.state == AppState.FAILED and not decisions.may_still_run(status):
                final = not self._task.will_retry(exception_for(status.error), by.try_info)
                found = decisions.after_end(found.updated(job=job.updated(submitted=True, final=final)), status)
        self._jobs.restore(found)

    def _latest_job(self, number: int, cluster: ClusterRef, client: ClusterClient) -> _FoundJob | None:
        limit = client.cluster.options.outage_limit
        manifest = retry_during_outage(partial(client.latest_job, self._task.identity), limit, first_contact=True)
        if not manifest:
            return None
        by = Submitter.model_validate_json(manifest["labels"][SUBMITTER_LABEL])
        if not decisions.is_same_task(by.try_info, self._task.try_info):
            return None
        # Clocks differ, so the counters come first. Clusters that share a job root each find the same job.
        rank = by.try_info.clears, by.try_info.try_number, manifest["created"], by.fallback, by.fallback == number
        return _FoundJob(rank, by, manifest, cluster, client)

    def submit_or_adopt(
        self, cluster: ClusterRef, client: ClusterClient, build: Callable[[], JobSpec], fallback: int = 0
    ) -> None:
        """Submit the job, or adopt an earlier try's. ``build`` is only called if one may have to be submitted."""
        jobs = self._jobs
        if jobs.has_saved_state:  # A state with no job would keep the next try from looking on the cluster.
            jobs.save(jobs.state)
        while True:
            step = decisions.next_step(jobs.state, cluster)
            if step == Step.CANCEL_PREVIOUS:
                self._cancel_previous_job(cluster)
            elif step == Step.ADOPT:
                self._adopt()
                break
            elif self._submit(cluster, client, build(), fallback):
                break
        self._task.push_handle(str(jobs.job.handle))

    def _submit(self, cluster: ClusterRef, client: ClusterClient, spec: JobSpec, fallback: int) -> bool:
        """Submit under the stored key, or under a new one. Return False if an earlier try had withdrawn the key."""
        jobs, this_try = self._jobs, self._jobs.state.try_info.try_number
        spec = adjusted_for_failures(client, spec, jobs.state, Quarantine(self._task, cluster, spec.recovery))
        is_new = jobs.state.job is None
        if is_new:
            if (factor := spec.more_memory.factor) > 1:
                self._log(f"Asking for {factor:.3g} times the task's memory, as an earlier job ran out")
            self._save_new_key(cluster, client, new_key(spec.app.name), fallback)
        elif jobs.job.handle and jobs.job.host:
            client.check_host(jobs.app_id, jobs.job.host)
        was_waiting, spec = bool(jobs.job.refused) and jobs.job.try_number == this_try, self._labelled(spec)
        try:
            sent = client.start(spec, str(jobs.job.key))
        except (InvalidJob, DiskFull):
            if is_new:  # Nothing was queued.
                jobs.update(job=None)
            raise
        except QueueFull as limit:
            if not (was_waiting and jobs.job.refused == str(limit)):
                self._log(f"Waiting for room in the queue: {limit}")
            self._save_answer(refused=str(limit), try_number=this_try)
            raise
        # If this very try was waiting with the key, it was a person who cancelled it, and the task reports that.
        if sent.withdrawn and not (is_new or was_waiting):
            jobs.mark_for_cancel()
            return False
        self._save_answer(
            handle=client.handle(sent.app_id),
            scheduler_id=sent.scheduler_id,
            submitted=True,
            refused=None,
            try_number=jobs.job.try_number if sent.adopted else this_try,
        )
        if sent.adopted and not is_new:
            self._adopt()
        else:
            self._log(f"Submitted {jobs.job.name} as {jobs.job.handle}")
        return True

    def _save_new_key(self, cluster: ClusterRef, client: ClusterClient, key: str, fallback: int) -> None:
        app_id = client.app_id_for(key)
        job = SubmittedJob(
            key=key,
            handle=app_id and client.handle(app_id),
            host=app_id and client.local_host_for(app_id),
            endpoint=endpoint_digest(client),
            fallback=fallback,
            storage=client.cluster.storage,
            **self._jobs.origin(cluster),
        )
        self._jobs.update(job=job, cursor=None)

    def _labelled(self, spec: JobSpec) -> JobSpec:
        """Return the job with the labels from which ``recover`` rebuilds the task state."""
        state, job = self._jobs.state, self._jobs.job
        by = Submitter(
            key=str(job.key),
            try_info=state.try_info,
            started=state.started,
            lineage=state.lineage,
            fallback=job.fallback,
            checkpoints_on=state.checkpoints_on,
        )
        labels = {**spec.labels, TASK_LABEL: self._task.identity, SUBMITTER_LABEL: by.model_dump_json(by_alias=True)}
        return replace(spec, lineage=state.lineage, labels=labels)

    def _save_answer(self, **changes: object) -> None:
        """Save what the scheduler answered. Its first answer starts the ``queue_timeout``."""
        job = self._jobs.job
        self._jobs.update(job=job.updated(since=time.time() if job.since is None else job.since, **changes))

    def _adopt(self) -> None:
        jobs = self._jobs
        if jobs.job.try_number != jobs.state.try_info.try_number:
            self._log(f"Adopted {jobs.job.name} from try {jobs.job.try_number}")

    def _cancel_previous_job(self, new_cluster: ClusterRef) -> None:
        jobs = self._jobs
        job, state = jobs.job, jobs.state
        if job.withdrawn and job.end_state:  # It has been cancelled already, and was seen to end.
            jobs.forget_job(state)
            return
        if job.end_state:
            self._log(f"The {job.name} of try {job.try_number} ended as {job.end_state}; a new one takes its place")
        else:
            why = "the task was cleared" if job.lineage != state.lineage else "a new one takes its place"
            self._log(f"Cancelling {job.name} from try {job.try_number}: {why}")
        if job.end_state and job.cluster != new_cluster:  # A task must be able to leave a cluster that is gone.
            jobs.try_to_cancel(ended=True)
        elif job.handle and job.end_state != AppState.SUCCEEDED.name:
            status = cancel(jobs.client, jobs.app_id, ended=bool(job.end_state))
            jobs.log_last_lines(status)
            state = decisions.after_end(state, status)
        if decisions.next_step(state, new_cluster) == Step.ADOPT:  # It succeeded before the cancel reached it.
            jobs.save(state)
            return
        jobs.forget_job(state)
