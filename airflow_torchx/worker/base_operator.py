"""Watching a job, reporting its outcome, and what becomes of it when the task ends first. Operators share it."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn

from airflow.sdk import conf
from airflow.sdk.exceptions import (
    AirflowRescheduleException,
    AirflowTaskTimeout,
    TaskDeferred,
)
from torchx.specs import AppState

from airflow_torchx._compat.task import TRIGGER_FAILED, state_of
from airflow_torchx.exceptions import ClusterUnreachable, TorchXError
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.links import TorchXJobLink
from airflow_torchx.models import typed
from airflow_torchx.models.status import JobStatus, exception_for
from airflow_torchx.task.decisions import killed_on_purpose, ran_out_of_time
from airflow_torchx.task.outputs import no_outputs, outputs
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.triggers.log_file import set_aside_trigger_logs
from airflow_torchx.triggers.stored_cursor import store_cursor, take_cursor
from airflow_torchx.triggers.teams import encrypt_connection
from airflow_torchx.triggers.torchx import Outcome, TorchXTrigger
from airflow_torchx.worker import alarm
from airflow_torchx.worker.airflow_task import AirflowTask, as_raised
from airflow_torchx.worker.ending import Ending
from airflow_torchx.worker.impersonation import why_others_cannot_follow
from airflow_torchx.worker.masked_value import unmasked
from airflow_torchx.worker.sigterm import Killed, KillSwitch
from airflow_torchx.worker.templated_operator import TemplatedOperator

if TYPE_CHECKING:
    from airflow.sdk import BaseOperatorLink, Context

POLL_INTERVAL = 10.0
#: Seconds past the deadline at which Airflow's scheduler wakes the task, if no triggerer has.
_BACKSTOP = 30.0


class Deadline(NamedTuple):
    #: In seconds since the epoch.
    at: float
    error: BaseException


class WatchingOperator(TemplatedOperator):
    template_fields: Sequence[str] = ("torchx_conn_id", "scheduler", "cfg")
    operator_extra_links: Collection[BaseOperatorLink] = (TorchXJobLink(),)
    ui_color = "#fbe3dd"

    #: The one output that the task returns, if not all of them.
    _returned_key: ClassVar[str | None] = None

    torchx_conn_id: str | None
    scheduler: str | None
    cfg: Mapping[str, Any] | None
    deferrable: bool | str | None
    poll_interval: float | timedelta | str
    xcom_log_lines: int | str

    #: The trigger's event, on a worker that takes over from one. Its trigger failed if it is empty.
    _event: Mapping[str, Any] | None = None

    @property
    def _owns_job(self) -> bool:
        return True

    def on_kill(self) -> None:
        self._switch.pull()

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        kwargs = next_kwargs or {}
        if next_method == TRIGGER_FAILED:  # A fault of the triggerer is no reason to give up on a job.
            problem = "".join(kwargs.get("traceback") or [str(kwargs.get("error"))])
            self.log.warning("The trigger did not finish, so this worker takes over: %s", problem)
            return self.execute_complete(context, {})
        return getattr(self, next_method)(context, **kwargs)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        """Carry on after a deferral, by the same path as before it."""
        self._event = event
        return self._run(context)

    @abstractmethod
    def _run(self, context: Context) -> Any:
        """Do the task's work, from its start or from a trigger's event."""

    @contextmanager
    def _attending(self, context: Context) -> Iterator[TaskRunner]:
        """Open the task's ledger. However the block fails, the job is left or cancelled, and every key is pushed."""
        alarm.keep_from_logging()
        self._instance = AirflowTask(self, context, self._switch)
        runner = None
        try:
            runner = TaskRunner(self._instance, self._interval)
            _ = self._deferrable, self._log_lines  # A bad value is refused before a job is queued.
            with self._switch.armed():
                if runner.is_blank:
                    self._recover(runner)
                if not runner.carries_on or not (runner.ledger.job and runner.job.submitted):
                    # The event is of an earlier try, which was cleared as it resumed, or the ledger was deleted since.
                    self._event = None
                yield runner
        except (TaskDeferred, AirflowRescheduleException):
            # The link is pushed already. Airflow would do it again while the task may be due on another worker.
            self.operator_extra_links = ()
            raise
        except Killed:
            raise self._ending(runner).after_kill() from None
        except BaseException as error:
            if self.execution_timeout:  # Airflow's alarm must not cut short the cancelling of the job.
                alarm.switch_off()
            final = as_raised(error, has_job=bool(runner and runner.ledger.job and runner.job.key))
            self._ending(runner).after_failure(final)
            if final is error:
                raise
            raise final from None

    def _recover(self, runner: TaskRunner) -> None:
        """Look on the cluster for a job of this task, which has no ledger. A sensor has its handle, and need not."""

    def _watch(self, runner: TaskRunner) -> JobStatus:
        """Return the job's last status. A deferrable task whose job goes on comes back here with the event."""
        event, self._event = self._event, None
        deadline = self._deadline(runner)
        status = None if event is None else self._take_over(runner, event, deadline)
        defers = self._deferrable and event != {}
        if reason := why_others_cannot_follow(self, runner.client.cluster):
            self.log.warning("%s", reason)
            defers = False
        while not (status and status.ended):
            status = self._look(runner, 0 if defers else None)
            if defers and not (status and status.ended):
                self._defer(runner, deadline)
        return status

    def _look(self, runner: TaskRunner, timeout: float | None) -> JobStatus | None:
        """Watch until the job ends or the timeout passes. At the deadline, raise."""
        deadline = self._deadline(runner)
        status = runner.watch(deadline.at - time.time() if deadline and timeout is None else timeout)
        trigger_cancels = self._owns_job and self._deferrable
        if deadline and time.time() >= deadline.at and ran_out_of_time(status, trigger_cancels=trigger_cancels):
            raise deadline.error
        return status

    def _past_doubt(self, runner: TaskRunner, status: JobStatus | None) -> JobStatus | None:
        """Wait out an ending in doubt. Only a process that has kept looking comes to believe it."""
        while status and status.state == AppState.UNKNOWN:
            status = self._look(runner, self._interval)
        return status

    def _report(self, runner: TaskRunner) -> Any:
        """Raise the job's failure, or return the task's value."""
        status = runner.status
        if status and status.error:
            raise exception_for(status.error, *runner.ledger.history)
        return self._returned(outputs(runner, self._log_lines))

    def _returned(self, values: dict[str, Any]) -> Any:
        if self._returned_key or not self.multiple_outputs:  # Otherwise Airflow pushes each key.
            self._instance.push(values)
        return values[self._returned_key] if self._returned_key else values

    def _deadline(self, runner: TaskRunner) -> Deadline | None:
        return min(self._deadlines(runner), key=lambda deadline: deadline.at, default=None)

    def _deadlines(self, runner: TaskRunner) -> Iterator[Deadline]:
        if self.execution_timeout:  # Airflow's own clock stands while the task is deferred, and then starts afresh.
            seconds = self.execution_timeout.total_seconds()
            error = AirflowTaskTimeout(f"The task ran past its execution_timeout of {seconds:g} s")
            yield Deadline(runner.ledger.started + seconds, error)

    def _keep_to_deadline(self, runner: TaskRunner) -> None:
        """Bring Airflow's alarm forward to the try's deadline, for work that does not watch the clock itself."""
        if deadline := self._deadline(runner):
            remaining = deadline.at - time.time()
            if remaining <= 0:
                raise deadline.error
            alarm.bring_forward(remaining)

    def _defer(self, runner: TaskRunner, deadline: Deadline | None) -> NoReturn:
        connection = self._instance.team_connection(runner.job.place)
        trigger = TorchXTrigger(
            handle=str(runner.job.handle),
            place=runner.job.place.model_dump(mode="json"),
            cursor=runner.pause(deadline.at if deadline and self._owns_job else None),
            interval=self._interval,
            deferred_at=time.time(),
            deadline=deadline and deadline.at,
            owns_job=self._owns_job,
            host=runner.job.host,
            connection=encrypt_connection(connection) if connection else None,
        )
        set_aside_trigger_logs(self._instance.ti)
        with self._instance.undisturbed():
            store_cursor(self._instance.ti, trigger.deferred_at, trigger.cursor)
            # A kill only reaches the worker with its next heartbeat, and a task that was killed gets no trigger.
            if killed_on_purpose(state_of(self._instance.ti)):
                self.on_kill()
        timeout = deadline and timedelta(seconds=deadline.at - time.time() + _BACKSTOP)
        self.defer(trigger=trigger, method_name="execute_complete", timeout=timeout)

    def _take_over(self, runner: TaskRunner, event: Mapping[str, Any], deadline: Deadline | None) -> JobStatus | None:
        with self._instance.undisturbed():
            bookmark = take_cursor(self._instance.ti, read=not event)
        runner.resume(event.get("cursor") or bookmark)
        if not event:
            return None
        outcome = Outcome.model_validate(event)
        if outcome.why == "unreachable":
            raise ClusterUnreachable(outcome.problem)
        if outcome.why == "deadline" and deadline:
            raise deadline.error
        return self._past_doubt(runner, runner.confirm(AppState[outcome.state], outcome.error))

    def _ending(self, runner: TaskRunner | None) -> Ending:
        return Ending(self._instance, runner, owns_job=self._owns_job, report=lambda: self._push_failure(runner))

    def _push_failure(self, runner: TaskRunner | None) -> None:
        values = no_outputs()
        with suppress(TorchXError):
            values = outputs(runner, self._log_lines) if runner else values
        # Airflow pushes a return value only on success.
        self._instance.push(values if self._returned_key else {**values, "return_value": values})

    def _hook(self, scheduler: str | None) -> TorchXHook:
        return TorchXHook(self.torchx_conn_id, scheduler, unmasked(self.cfg), folder=self._folder)

    @cached_property
    def _switch(self) -> KillSwitch:
        return KillSwitch()

    @property
    def _folder(self) -> Path | None:
        return Path(self.dag.fileloc).absolute().parent if self.has_dag() else None  # type: ignore[no-untyped-call]

    @property
    def _deferrable(self) -> bool:
        if self.deferrable is None:
            return conf.getboolean("operators", "default_deferrable", fallback=False)
        return typed.parse("deferrable", self.deferrable, typed.boolean)

    @property
    def _interval(self) -> float:
        return typed.parse("poll_interval", self.poll_interval, typed.seconds)

    @property
    def _log_lines(self) -> int:
        return typed.parse("xcom_log_lines", self.xcom_log_lines, typed.count)
