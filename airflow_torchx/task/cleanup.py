"""What happens to a job when its task fails or is killed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from torchx.specs import AppState

from airflow_torchx.exceptions import InvalidJob, QueueTimeout, TorchXError
from airflow_torchx.runtime.record import failure
from airflow_torchx.task.background_cancel import BackgroundCancel
from airflow_torchx.task.decisions import OUT_OF_TIME, continues_elsewhere, killed_on_purpose, why_killed
from airflow_torchx.task.interface import Task
from airflow_torchx.task.job_manager import JobManager, no_outputs

#: The ``error.kind`` of a job that we or the scheduler refused.
REFUSED = "refused"
#: A killed task has five seconds. If it has not seen its job end by then, the background cancel takes over.
_WAIT_WHEN_KILLED = 3.0
_MARKED_BY_A_PERSON = ("failed", "success")


class Cleanup:
    """Leave the job to the next try or cancel it, and push the outputs. ``jobs`` is None if the state did not load."""

    def __init__(self, task: Task, jobs: JobManager | None) -> None:
        self._task, self._jobs = task, jobs

    def after_failure(self, error: BaseException) -> None:
        try:
            if jobs := self._with_running_job:
                self._leave_or_cancel(jobs, error)
            self._push_last_job()
            self._push_outputs(error)
        except Exception as problem:  # It must not hide the failure itself.
            self._task.log(f"Could not finish up after the task's failure: {problem}")

    def after_kill(self) -> BaseException:
        """Cancel the job if a person stopped the task, but not for an eviction. Return the exception to fail with."""
        with self._background_cancel() as state:
            if not killed_on_purpose(state):
                evicted = TorchXError("The worker was told to stop")
                if not continues_elsewhere(state):
                    self.after_failure(evicted)
                elif jobs := self._with_running_job:  # Nothing is pushed, as the XComs are the next try's.
                    self._leave(jobs)
                return evicted
            if state in _MARKED_BY_A_PERSON:  # This comes first, as SIGKILL may cut the rest short.
                self._push_last_job()
            with suppress(Exception):  # Airflow refuses to save the state of a try that was cleared.
                if jobs := self._with_running_job:
                    jobs.cancel(why_killed(state), _WAIT_WHEN_KILLED)
        if state in _MARKED_BY_A_PERSON:
            with suppress(Exception):
                self._push_outputs()
        return self._task.killed_error(why_killed(state).capitalize())

    def _leave_or_cancel(self, jobs: JobManager, error: BaseException) -> None:
        if isinstance(error, self._task.timeout_error):
            with suppress(Exception):
                jobs.mark_for_cancel()
            jobs.cancel(OUT_OF_TIME)
        # A scheduler that restarts gives another try even after the last.
        elif self._task.will_retry(error) or continues_elsewhere(self._airflow_state()):
            self._leave(jobs)
        else:
            jobs.cancel("the task has no try left")

    def _leave(self, jobs: JobManager) -> None:
        self._task.log(f"Leaving {jobs.job.name} to the next try")

    def _push_last_job(self) -> None:
        with suppress(Exception):  # At worst, the report lacks this job's hours.
            if (jobs := self._with_running_job) and jobs.status and jobs.status.state == AppState.RUNNING:
                self._task.push_last_job(jobs.status.attempt())

    def _push_outputs(self, error: BaseException | None = None) -> None:
        values = no_outputs()
        with suppress(TorchXError):
            values = self._jobs.outputs(self._task.settings.log_lines) if self._jobs else values
        cause = str(error).partition("\n")[0]
        if isinstance(error, QueueTimeout):
            values["error"] = failure(error.kind, cause)
        elif isinstance(error, InvalidJob) and not (values["error"] and values["scheduler_id"]):
            values["error"] = failure(REFUSED, cause)
        self._task.push_outputs(values, failed=True)

    @contextmanager
    def _background_cancel(self) -> Iterator[str | None]:
        """Yield the task's state. If that calls for a cancel, another process finishes what the block starts."""
        jobs, background = self._with_running_job, None
        if jobs and jobs.job.handle:
            with suppress(TorchXError, OSError, EOFError):
                background = BackgroundCancel(jobs.client.cluster, jobs.app_id, self._airflow_state, self._must_cancel)
        try:
            yield background.state if background else self._airflow_state()
        finally:
            if background:
                background.close(job_ended=not self._with_running_job)

    def _airflow_state(self) -> str | None:
        try:
            state = self._task.airflow_state()
            # It may be the next try that is running. Airflow then no longer shows the task state to this one.
            replaced = state == "running" and self._with_running_job and self._task.load_state() is None
            return "up_for_retry" if replaced else state
        except Exception:  # Airflow also stops a worker that cannot reach it, which counts as an eviction.
            return "running"

    def _must_cancel(self, state: str | None) -> bool:
        return killed_on_purpose(state) or (self._task.try_info.is_last and not continues_elsewhere(state))

    @property
    def _with_running_job(self) -> JobManager | None:
        """The job manager, if the task owns a job that may be running."""
        jobs = (self._jobs or self._reloaded) if self._task.owns_job else None
        return jobs if jobs and jobs.may_be_running else None

    @cached_property
    def _reloaded(self) -> JobManager | None:
        """Load the state again: the first failure may have been a timeout, and an earlier try's job may be running."""
        with suppress(Exception):
            return JobManager(self._task)
        return None
