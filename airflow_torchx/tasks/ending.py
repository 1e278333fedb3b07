"""What becomes of a job whose task ends first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from airflow.sdk.exceptions import AirflowTaskTerminated, AirflowTaskTimeout

from airflow_torchx.core.handle import Handle
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.tasks.decisions import killed_on_purpose, why_killed
from airflow_torchx.tasks.deputy import Deputy
from airflow_torchx.tasks.instance import Instance, state_of
from airflow_torchx.tasks.lifecycle import Lifecycle

#: A killed task has five seconds. What it has not seen end by then, its deputy makes sure of.
_WAIT_WHEN_KILLED = 3.0


@dataclass(frozen=True)
class Ending:
    instance: Instance
    #: None if the ledger could not be opened.
    life: Lifecycle | None
    owns_job: bool
    #: Pushes the task's keys.
    report: Callable[[], None]

    def after_failure(self, error: BaseException) -> None:
        """Leave the job to a retry, or cancel it."""
        try:
            if life := self._with_job:
                self._leave_or_cancel(life, error)
            self.report()
        except Exception as problem:  # It must not hide the failure itself.
            self.instance.say(f"Could not finish up after the task's failure: {problem}")

    def after_kill(self) -> BaseException:
        """Tell an eviction from a person's kill, act on it, and return the exception to fail with."""
        with self._asking() as state:
            if not killed_on_purpose(state):
                evicted = TorchXError("The worker was told to stop")
                self.after_failure(evicted)
                return evicted
            with suppress(Exception):  # Airflow takes no more notes from a try that was cleared.
                if life := self._with_job:
                    life.stop(why_killed(state), _WAIT_WHEN_KILLED)
        if state in ("failed", "success"):
            with suppress(Exception):
                self.report()
        return AirflowTaskTerminated(why_killed(state).capitalize())

    def _leave_or_cancel(self, life: Lifecycle, error: BaseException) -> None:
        if isinstance(error, AirflowTaskTimeout):
            with suppress(Exception):
                life.condemn()
            life.stop("the task has run out of time")
        elif self.instance.will_retry(error):
            self.instance.say(f"Leaving {life.job.name} to the next try")
        else:
            life.stop("the task has no try left")

    @contextmanager
    def _asking(self) -> Iterator[str | None]:
        """Give the task's state. If it calls for a cancel that the block does not see through, a deputy does."""
        life, deputy = self._with_job, None
        if life and life.job.handle:
            with suppress(TorchXError, OSError, EOFError):
                deputy = Deputy(life.backend.cluster, Handle.parse(life.job.handle).app_id, self._state, self._cancels)
        try:
            yield deputy.state if deputy else self._state()
        finally:
            if deputy:
                deputy.leave(job_ended=not self._with_job)

    def _state(self) -> str | None:
        try:
            return state_of(self.instance.ti)
        except Exception:  # Airflow also stops a worker that cannot reach it, and that is nobody's wish.
            return "running"

    def _cancels(self, state: str | None) -> bool:
        return killed_on_purpose(state) or self.instance.turn.is_last

    @property
    def _with_job(self) -> Lifecycle | None:
        """The life cycle, if it has a job of its own that may be running."""
        return self.life if self.life and self.life.may_be_running and self.owns_job else None
