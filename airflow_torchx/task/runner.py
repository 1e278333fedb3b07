"""A task's life cycle: submit or adopt a job, watch it or defer, resubmit it, and report how it ended."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from torchx.specs import AppState

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.backends.outage_retry import OUTAGES
from airflow_torchx.client.room import wait_for_turn
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob, QueueFull, QueueTimeout
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import new_key
from airflow_torchx.models.job_spec import JobSpec, NoItems
from airflow_torchx.models.status import JobStatus, exception_for
from airflow_torchx.spec.fallbacks import Fallback
from airflow_torchx.spec.implicit_local import ConnectionNotFound, needs_a_cluster
from airflow_torchx.task import decisions
from airflow_torchx.task.cleanup import Cleanup
from airflow_torchx.task.destinations import Destination, Destinations, errors_named_for_fallback
from airflow_torchx.task.interface import Task
from airflow_torchx.task.job_manager import JobManager, no_outputs
from airflow_torchx.task.outputs import check_outputs, copy_outputs
from airflow_torchx.task.queue_timeout import StartDeadline
from airflow_torchx.task.sigterm import Killed
from airflow_torchx.task.state import Outcome
from airflow_torchx.task.submitting import JobSubmitter

BuildJob = Callable[[Cluster, Fallback], JobSpec]


class TaskRunner:
    """Run a task for as long as it stays on one worker. Blocking and deferred tasks take the same path.

    :param task: The task instance.
    :param event: The trigger's event, if the task is resuming from a deferral. It is empty if the trigger failed.
    """

    def __init__(self, task: Task, event: Mapping[str, Any] | None = None) -> None:
        self._task, self._event = task, event
        self._trigger_failed = event == {}

    def run(self, build: BuildJob) -> dict[str, Any]:
        """Run the task's job and return its outputs, or raise its failure. The operator and the decorator call this."""
        with self._cleanup_on_failure():
            jobs, settings = self._jobs, self._task.settings
            try_info = self._task.try_info
            may_have_submitted = try_info.try_number > 1 or try_info.clears > 0 or self._event is not None
            if may_have_submitted and not settings.dryrun and not jobs.has_saved_state:
                self._recover_state()
            is_first_run = self._event is None
            self._drop_stale_event()
            if self._event is None:
                if settings.fallbacks and is_first_run and decisions.needs_new_job(jobs.state):
                    self._check_fallbacks(build)
                if settings.dryrun:
                    return self._dry_run(build)
                if settings.timeout:
                    jobs.handle_previous_timeout(*settings.timeout)
                try:
                    self._submit_or_adopt(build)
                except NoItems:
                    return self._succeed_without_items()
                if not settings.wait_for_completion and jobs.poll_once().state != AppState.CANCELLED:
                    return self._succeed(jobs.outputs(settings.log_lines))
            while self._record_end(self._wait(), build):
                self._enforce_deadline()
                self._submit_or_adopt(build)
            return self._report()

    def sense(self, handle: str, poke_until_done: Callable[[], object]) -> dict[str, Any]:
        """Wait for a job that is already submitted, and return its outputs. ``poke_until_done`` calls ``poke``."""
        with self._cleanup_on_failure():
            self._drop_stale_event()
            if self._event is None:
                cluster, _ = self._task.find_cluster(has_job=self._jobs.may_be_running, fallback=Fallback())
                self._jobs.attach(cluster, handle)
            poke_until_done()
            assert self._jobs.status
            self._jobs.record_end(self._jobs.status)
            return self._report()

    def poke(self, *, reschedule: bool) -> bool:
        """Return whether the job has ended. Unless the sensor is to be rescheduled, wait or defer until it has."""
        if not reschedule or self._task.settings.deferrable:
            return self._wait().ended
        status = self._wait_out_unknown(self._watch(0))
        self._jobs.save_cursor()
        return bool(status and status.ended)

    @contextmanager
    def _cleanup_on_failure(self) -> Iterator[None]:
        """Load the task state. However the block fails, the job is left or cancelled, and the outputs are pushed."""
        task, jobs = self._task, None
        try:
            self._jobs = jobs = JobManager(task, task.settings.poll_interval)
            self._destinations, self._start_deadline = Destinations(task, jobs), StartDeadline(task, jobs)
            with task.kill_switch.armed():
                yield
        except task.suspensions:
            task.before_suspension()
            raise
        except BaseException as error:
            task.cancel_alarm()  # It must not cut the cancelling of the job short.
            if isinstance(error, Killed):
                raise Cleanup(task, jobs).after_kill() from None
            final = task.to_airflow_error(error, has_job=bool(jobs and jobs.state.job and jobs.job.key))
            Cleanup(task, jobs).after_failure(final)
            if final is error:
                raise
            raise final from None

    def _recover_state(self) -> None:
        destinations = self._destinations.all()
        JobSubmitter(self._task, self._jobs).recover([(each.cluster, each.client) for each in destinations])
        own_cluster = destinations[0].client.cluster
        if self._event is not None and own_cluster.is_implicitly_local and not self._jobs.has_saved_state:
            raise needs_a_cluster("The task was waiting for a job that this host does not have")

    def _drop_stale_event(self) -> None:
        """Forget the trigger's event and its log cursor, unless they are about this try's job."""
        if not (self._jobs.is_same_try and self._jobs.state.job and self._jobs.job.submitted):
            # The task waited for room. Or the event is an earlier try's, or the task state was deleted since.
            if self._event is not None:
                self._task.take_cursor(read=False)
            self._event = None

    def _check_fallbacks(self, build: BuildJob) -> None:
        """Refuse a bad fallback now, and not when it is needed. The task's own arguments come first."""
        with suppress(NoItems):
            for destination in self._destinations.all():
                spec = self._build(build, destination)
                if destination.number:  # One that is down today must not keep the task from its own cluster.
                    with errors_named_for_fallback(destination.number), suppress(*OUTAGES):
                        destination.client.preview(spec, new_key(spec.app.name))

    def _submit_or_adopt(self, build: BuildJob) -> None:
        """Return once the task has a job that its scheduler has taken. At a limit, wait or defer until it does."""
        jobs = self._jobs
        while True:
            if not decisions.needs_new_job(jobs.state) and jobs.job.refused:
                self._enforce_deadline()
                self._start_deadline.enforce(None)
            try:
                return self._submit_to(self._destinations.choose(), build)
            except QueueFull:
                pass
            if self._may_defer and self._start_deadline.seconds_left > 0:
                self._task.defer(jobs.job, {}, self._deadline, self._start_deadline.at)
            timeout = min(self._time_left(), self._start_deadline.seconds_left)
            wait_for_turn(jobs.client, self._task.settings.poll_interval, timeout)

    def _submit_to(self, destination: Destination, build: BuildJob) -> None:
        jobs, (number, _, cluster, client) = self._jobs, destination
        if client.cluster.is_implicitly_local and jobs.state.job and jobs.job.cluster.conn_id and not jobs.job.fallback:
            raise needs_a_cluster("The task's last job ran on a cluster")
        if decisions.lost_default_connection(jobs.state, cluster):
            raise ConnectionNotFound(
                "The task's last job went through the connection 'torchx_default', which was not found now. Check that "
                "connection and Airflow's secrets backend, or clear the task to submit from this host"
            )
        JobSubmitter(self._task, jobs).submit_or_adopt(cluster, client, lambda: self._build(build, destination), number)

    def _dry_run(self, build: BuildJob) -> dict[str, Any]:
        cluster, client = self._task.find_cluster(has_job=False, fallback=Fallback())
        try:
            spec = self._build(build, Destination(0, Fallback(), cluster, client))
        except NoItems:
            return self._succeed_without_items()
        request = client.preview(spec, new_key(spec.app.name))
        self._task.log(f"A dry run, so nothing is submitted. The request:\n{request}")
        return self._succeed({**no_outputs(), "request": request})

    def _build(self, build: BuildJob, destination: Destination) -> JobSpec:
        # The user's own code may call Airflow.
        with self._task.kill_switch.held(), errors_named_for_fallback(destination.number):
            spec = build(destination.client.cluster, destination.fallback)
        if self._task.settings.wait_for_completion:
            check_outputs(self._task)
            return spec
        if spec.recovery:
            raise InvalidJob("recovery needs a task that watches its job; drop it, or drop wait_for_completion=False")
        if spec.outputs:
            raise InvalidJob("outputs need a task that waits for its job; drop them, or drop wait_for_completion=False")
        return replace(spec, labels={**spec.labels, "detached": "true"})

    def _wait(self) -> JobStatus:
        """Return the job's final status. A deferrable task defers instead, and comes back here with the event."""
        task, jobs = self._task, self._jobs
        event, self._event = self._event, None
        status = None if event is None else self._resume(event)
        defers, self._trigger_failed = self._may_defer, False
        while not (status and status.ended):
            status = self._watch(0 if defers else min(self._time_left(), self._start_deadline.seconds_left))
            status = self._start_deadline.enforce(status) or status
            if defers and not (status and status.ended):
                cursor = jobs.save_cursor(cancel_at=self._deadline if task.owns_job else None)
                task.defer(jobs.job, cursor, self._deadline, self._start_deadline.at)
        return status

    @property
    def _may_defer(self) -> bool:
        task = self._task
        # The first is asked of every task, as it warns if the tab cannot follow the job either.
        can_follow = task.triggerer_can_follow(self._jobs.client.cluster)
        return can_follow and task.settings.deferrable and not self._trigger_failed

    def _record_end(self, status: JobStatus, build: BuildJob) -> bool:
        """Save how the job ended, and return whether this try goes on to another."""

        def next_job() -> tuple[ClusterClient, JobSpec]:
            destination = self._destinations.current()
            return destination.client, self._build(build, destination)

        is_withdrawn = bool(status.error and status.error["kind"] == QueueTimeout.kind)
        return is_withdrawn or self._jobs.record_end(status, self._task.settings.recovery, next_job)

    def _resume(self, event: Mapping[str, Any]) -> JobStatus | None:
        """Take the job back from a trigger. Return its status, or None if that is not known."""
        stored_cursor = self._task.take_cursor(read=not event)
        self._jobs.resume(event.get("cursor") or stored_cursor)
        if not event:
            return None
        outcome, timeout = Outcome.model_validate(event), self._task.settings.timeout
        if outcome.why == "unreachable":
            # The worker reads the connection again, which the trigger of a team's task cannot. So it asks once more.
            status = self._watch(0)
            if not status or status.state == AppState.UNKNOWN:
                raise ClusterUnreachable(outcome.problem)
            return status
        if outcome.why == "deadline" and timeout:
            raise timeout.error
        if outcome.why == "not_started":
            return None
        return self._wait_out_unknown(self._jobs.confirm(AppState[outcome.state], outcome.error))

    def _watch(self, seconds: float) -> JobStatus | None:
        """Watch the job for that long, or until it ends. At the try's deadline, raise."""
        settings = self._task.settings
        status = self._jobs.watch(seconds)
        trigger_cancels = self._task.owns_job and settings.deferrable
        timed_out = self._time_left() <= 0 and decisions.ran_out_of_time(status, trigger_cancels=trigger_cancels)
        if settings.timeout and timed_out:
            raise settings.timeout.error
        return status

    def _wait_out_unknown(self, status: JobStatus | None) -> JobStatus | None:
        """Poll while the state is unknown. Only a process that keeps polling can confirm an ending that may change."""
        while status and status.state == AppState.UNKNOWN:
            status = self._watch(self._task.settings.poll_interval)
        return status

    def _enforce_deadline(self) -> None:
        """Raise at the deadline even during a submission or a copy, which do not watch the clock themselves."""
        if timeout := self._task.settings.timeout:
            if (seconds := self._time_left()) <= 0:
                raise timeout.error
            self._task.shorten_alarm(seconds)

    @property
    def _deadline(self) -> float | None:
        """When the try runs out of time. Airflow's own clock stops during a deferral, and then starts again at zero."""
        timeout = self._task.settings.timeout
        return self._jobs.state.started + timeout.seconds if timeout else None

    def _time_left(self) -> float:
        return math.inf if self._deadline is None else self._deadline - time.time()

    def _report(self) -> dict[str, Any]:
        """Raise the job's failure, or return its outputs."""
        jobs = self._jobs
        if jobs.status and jobs.status.error:
            raise exception_for(jobs.status.error, *jobs.state.history)
        values = jobs.outputs(self._task.settings.log_lines)
        if self._task.settings.outputs:
            self._enforce_deadline()
            values["outputs"] = copy_outputs(self._task, jobs.client, jobs.app_id)
        return self._succeed(values)

    def _succeed_without_items(self) -> dict[str, Any]:
        self._task.log("each is empty, so nothing is submitted")
        return self._succeed({**no_outputs(), "state": AppState.SUCCEEDED.name, "result": []})

    def _succeed(self, values: dict[str, Any]) -> dict[str, Any]:
        self._task.push_outputs(values, failed=False)
        return values
