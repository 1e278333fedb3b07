"""The base of the operator and the sensor, which connects Airflow's entry points to a ``TaskRunner``."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import conf
from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_torchx._compat.task import TRIGGER_FAILED
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.links import TorchXJobLink
from airflow_torchx.models import typed
from airflow_torchx.task.protocol import Settings, Timeout
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.task.sigterm import KillSwitch
from airflow_torchx.worker import alarm
from airflow_torchx.worker.airflow_task import AirflowTask
from airflow_torchx.worker.masked_value import unmasked
from airflow_torchx.worker.templated_operator import TemplatedOperator

if TYPE_CHECKING:
    from airflow.sdk import BaseOperatorLink, Context

POLL_INTERVAL = 10.0


class TorchXBaseOperator(TemplatedOperator):
    template_fields: Sequence[str] = ("torchx_conn_id", "scheduler", "cfg")
    operator_extra_links: Collection[BaseOperatorLink] = (TorchXJobLink(),)
    ui_color = "#fbe3dd"

    #: Whether the task's return value is the dict of all its outputs.
    _returns_outputs: ClassVar[bool] = True

    torchx_conn_id: str | None
    scheduler: str | None
    cfg: Mapping[str, Any] | None
    deferrable: bool | str | None
    poll_interval: float | timedelta | str
    xcom_log_lines: int | str

    def on_kill(self) -> None:
        self._kill_switch.pull()

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        kwargs = next_kwargs or {}
        if next_method == TRIGGER_FAILED:  # A fault of the triggerer is no reason to give up on a job.
            problem = "".join(kwargs.get("traceback") or [str(kwargs.get("error"))])
            self.log.warning("The trigger did not finish, so this worker takes over: %s", problem)
            return self.execute_complete(context, {})
        return getattr(self, next_method)(context, **kwargs)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        """Resume the task after a deferral."""
        return self._run(context, event)

    @abstractmethod
    def _run(self, context: Context, event: Mapping[str, Any] | None = None) -> Any:
        """Do the task's work, from its start or from a trigger's event."""

    def _runner(self, context: Context, event: Mapping[str, Any] | None) -> TaskRunner:
        alarm.keep_from_logging()
        task = AirflowTask(
            self, context, self._kill_switch, self._hook, self._settings, self._owns_job, self._returns_outputs
        )
        return TaskRunner(task, event)

    def _settings(self) -> Settings:
        deferrable, timeout = self.deferrable, None
        if deferrable is None:
            deferrable = conf.getboolean("operators", "default_deferrable", fallback=False)
        if self.execution_timeout:
            seconds = self.execution_timeout.total_seconds()
            timeout = Timeout(seconds, AirflowTaskTimeout(f"The task ran past its execution_timeout of {seconds:g} s"))
        return Settings(
            poll_interval=typed.parse("poll_interval", self.poll_interval, typed.seconds),
            deferrable=typed.parse("deferrable", deferrable, typed.boolean),
            log_lines=typed.parse("xcom_log_lines", self.xcom_log_lines, typed.count),
            timeout=timeout,
        )

    def _hook(self) -> TorchXHook:
        return TorchXHook(self.torchx_conn_id, self.scheduler, unmasked(self.cfg), folder=self._folder)

    @property
    def _owns_job(self) -> bool:
        return True

    @cached_property
    def _kill_switch(self) -> KillSwitch:
        return KillSwitch()

    @property
    def _folder(self) -> Path | None:
        return Path(self.dag.fileloc).absolute().parent if self.has_dag() else None  # type: ignore[no-untyped-call]
