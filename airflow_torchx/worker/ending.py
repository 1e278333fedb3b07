"""What becomes of a job whose task ends first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from airflow.sdk.exceptions import AirflowTaskTerminated, AirflowTaskTimeout

from airflow_torchx._compat.task import state_of
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.handle import Handle
from airflow_torchx.task.background_cancel import BackgroundCancel
from airflow_torchx.task.decisions import goes_on_elsewhere, killed_on_purpose, why_killed
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.worker.airflow_task import AirflowTask

#: A killed task has five seconds. What it has not seen end by then, its deputy makes sure of.
_WAIT_WHEN_KILLED = 3.0


@dataclass(frozen=True)
class Ending:
    instance: AirflowTask
    #: None if the ledger could not be opened.
    runner: TaskRunner | None
    owns_job: bool
    #: Pushes the task's keys.
    report: Callable[[], None]

    def after_failure(self, error: BaseException) -> None:
        """Leave the job to a retry, or cancel it."""
        try:
            if runner := self._with_job:
                self._leave_or_cancel(runner, error)
            self.report()
        except Exception as problem:  # It must not hide the failure itself.
            self.instance.say(f"Could not finish up after the task's failure: {problem}")

    def after_kill(self) -> BaseException:
        """Tell an eviction from a person's kill, act on it, and return the exception to fail with."""
        with self._asking() as state:
            if not killed_on_purpose(state):
                evicted = TorchXError("The worker was told to stop")
                if not goes_on_elsewhere(state):
                    self.after_failure(evicted)
                elif runner := self._with_job:  # It pushes nothing, as the XComs are the next try's.
                    self._leave(runner)
                return evicted
            with suppress(Exception):  # Airflow takes no more notes from a try that was cleared.
                if runner := self._with_job:
                    runner.stop(why_killed(state), _WAIT_WHEN_KILLED)
        if state in ("failed", "success"):
            with suppress(Exception):
                self.report()
        return AirflowTaskTerminated(why_killed(state).capitalize())

    def _leave_or_cancel(self, runner: TaskRunner, error: BaseException) -> None:
        if isinstance(error, AirflowTaskTimeout):
            with suppress(Exception):
                runner.mark_for_cancel()
            runner.stop("the task has run out of time")
        # A scheduler that restarts gives another try even after the last.
        elif self.instance.will_retry(error) or goes_on_elsewhere(self._state()):
            self._leave(runner)
        else:
            runner.stop("the task has no try left")

    def _leave(self, runner: TaskRunner) -> None:
        self.instance.say(f"Leaving {runner.job.name} to the next try")

    @contextmanager
    def _asking(self) -> Iterator[str | None]:
        """Give the task's state. If it calls for a cancel that the block does not see through, a deputy does."""
        runner, deputy = self._with_job, None
        if runner and runner.job.handle:
            with suppress(TorchXError, OSError, EOFError):
                deputy = BackgroundCancel(
                    runner.client.cluster, Handle.parse(runner.job.handle).app_id, self._state, self._cancels
                )
        try:
            yield deputy.state if deputy else self._state()
        finally:
            if deputy:
                deputy.leave(job_ended=not self._with_job)

    def _state(self) -> str | None:
        try:
            state = state_of(self.instance.ti)
            # It may be the next try that runs. Airflow then no longer shows this one its ledger.
            replaced = state == "running" and self._with_job and self.instance.load() is None
            return "up_for_retry" if replaced else state
        except Exception:  # Airflow also stops a worker that cannot reach it, and that is nobody's wish.
            return "running"

    def _cancels(self, state: str | None) -> bool:
        return killed_on_purpose(state) or (self.instance.turn.is_last and not goes_on_elsewhere(state))

    @property
    def _with_job(self) -> TaskRunner | None:
        """The life cycle, if it has a job of its own that may be running."""
        runner = (self.runner or self._reopened) if self.owns_job else None
        return runner if runner and runner.may_be_running else None

    @cached_property
    def _reopened(self) -> TaskRunner | None:
        """What kept the ledger shut may have passed, as a timeout does, and an earlier try's job may be running."""
        with suppress(Exception):
            return TaskRunner(self.instance)
        return None
