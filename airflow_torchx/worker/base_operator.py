"""The base of the operator and the sensor, which renders their arguments and runs them through a ``TaskRunner``."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any, ClassVar

import jinja2
from airflow.sdk import BaseOperatorLink, Context, conf
from airflow.sdk.exceptions import AirflowTaskTimeout
from airflow.sdk.log import mask_secret

from airflow_torchx._compat.operator import SelfRenderingOperator
from airflow_torchx._compat.task import TRIGGER_FAILED
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.links import TorchXJobLink
from airflow_torchx.models import parsers
from airflow_torchx.spec.fallbacks import Fallback
from airflow_torchx.task.interface import Settings, Timeout
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.task.sigterm import KillSwitch
from airflow_torchx.worker import timeout_alarm
from airflow_torchx.worker.airflow_task import AirflowTask, InvalidJob
from airflow_torchx.worker.masked_value import masked, unmasked
from airflow_torchx.worker.templating import TooDeep, references, rendered

POLL_INTERVAL = 10.0
#: Airflow calls a function in a template field to get the value. Here the function is the value.
_TAKE_FUNCTIONS = ("app", "component", "op_args", "op_kwargs")


class TorchXBaseOperator(SelfRenderingOperator):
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

    _references = staticmethod(references)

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
        timeout_alarm.install_silent_handler()
        task = AirflowTask(
            self, context, self._kill_switch, self._hook, self._settings, self._owns_job, self._returns_outputs
        )
        return TaskRunner(task, event)

    def _render_fields(
        self, parent: Any, names: Iterable[str], context: Context, jinja_env: jinja2.Environment, resolved: set[int]
    ) -> None:
        for name in names:
            value = getattr(parent, name)
            try:
                if isinstance(value, FunctionType) and name not in _TAKE_FUNCTIONS:
                    value = value(context=context, jinja_env=jinja_env)
                elif id(value) not in resolved:
                    value = rendered(value, context, jinja_env)
            except TooDeep as error:
                raise InvalidJob(f"{name} {error}") from None
            except jinja2.TemplateError as error:
                remedy = "Fix the template, or wrap text that is not one in airflow.sdk.literal()"
                raise InvalidJob(f"{name} holds a template that cannot be rendered: {error}. {remedy}") from None
            if name == "secret_env" and isinstance(value, Mapping):
                # Now, as the same value may be in another field, and Airflow stores them all before `execute`.
                mask_secret([str(secret) for secret in value.values()])
            setattr(parent, name, masked(name, value))

    def _settings(self) -> Settings:
        deferrable, timeout = self.deferrable, None
        if deferrable is None:
            deferrable = conf.getboolean("operators", "default_deferrable", fallback=False)
        if self.execution_timeout:
            seconds = self.execution_timeout.total_seconds()
            timeout = Timeout(seconds, AirflowTaskTimeout(f"The task ran past its execution_timeout of {seconds:g} s"))
        return Settings(
            poll_interval=parsers.parse("poll_interval", self.poll_interval, parsers.seconds),
            deferrable=parsers.parse("deferrable", deferrable, parsers.boolean),
            log_lines=parsers.parse("xcom_log_lines", self.xcom_log_lines, parsers.count),
            timeout=timeout,
        )

    def _hook(self, fallback: Fallback) -> TorchXHook:
        arguments = fallback.cluster_arguments(self.torchx_conn_id, self.scheduler, unmasked(self.cfg))
        return TorchXHook(*arguments, folder=self._folder)

    @property
    def _owns_job(self) -> bool:
        return True

    @cached_property
    def _kill_switch(self) -> KillSwitch:
        return KillSwitch()

    @property
    def _folder(self) -> Path | None:
        return Path(self.dag.fileloc).absolute().parent if self.has_dag() else None  # type: ignore[no-untyped-call]
