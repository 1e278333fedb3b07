"""The sensor that waits for one job."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from itertools import chain
from typing import Any

from airflow.sdk import BaseSensorOperator, Context, XComArg
from airflow.sdk.exceptions import AirflowSensorTimeout, AirflowSkipException

from airflow_torchx.exceptions import JobFailed
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.models import parsers
from airflow_torchx.models.status import exception_for
from airflow_torchx.spec.fallbacks import Fallback
from airflow_torchx.task.interface import Settings, Timeout
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.worker.base_operator import POLL_INTERVAL, TorchXBaseOperator


class TorchXSensor(TorchXBaseOperator, BaseSensorOperator):
    """Wait for a job, follow its logs, and push what ``TorchXOperator`` does. It fails when the job does.

    :param handle: A job of ours, or one that others submitted, such as ``slurm://torchx/1234``.
    :param torchx_conn_id: The job's cluster. By default ``torchx_default``, if it has the handle's scheduler. A job
        that an upstream task sent to one of its ``fallbacks`` is found there.
    :param scheduler: By default the handle's.
    :param cfg: Scheduler options, laid over the connection's.
    :param deferrable: Wait in the triggerer. By default Airflow's ``default_deferrable``, unless in reschedule mode.
    :param poll_interval: The longest pause between polls; they start quicker. By default ``poke_interval``, else 10 s.
    :param poke_interval: In reschedule mode, the pause between pokes. By default ``poll_interval``, else 60 s.
    :param cancel_on_kill: Cancel the job when the task is stopped on purpose, runs out of time, or has no try left.
    :param xcom_log_lines: How many of each replica's last lines go into ``logs``.
    """

    template_fields: Sequence[str] = ("handle", *TorchXBaseOperator.template_fields)

    _active_runner: TaskRunner | None = None

    def __init__(
        self,
        *,
        handle: str | XComArg,
        torchx_conn_id: str | None = None,
        scheduler: str | None = None,
        cfg: Mapping[str, Any] | None = None,
        deferrable: bool | None = None,
        poll_interval: float | timedelta | None = None,
        poke_interval: float | timedelta | None = None,
        cancel_on_kill: bool = False,
        xcom_log_lines: int = 100,
        multiple_outputs: bool = True,
        **kwargs: Any,
    ) -> None:
        if poke_interval is None:
            poke_interval = parsers.parse("poll_interval", poll_interval, parsers.seconds) if poll_interval else None
        super().__init__(
            poke_interval=60 if poke_interval is None else poke_interval, multiple_outputs=multiple_outputs, **kwargs
        )
        self.handle = handle
        self.torchx_conn_id, self.scheduler, self.cfg = torchx_conn_id, scheduler, cfg
        self.deferrable = False if deferrable is None and self.reschedule else deferrable
        self.poll_interval = (poke_interval or POLL_INTERVAL) if poll_interval is None else poll_interval
        self.cancel_on_kill = parsers.parse("cancel_on_kill", cancel_on_kill, parsers.boolean)
        self.xcom_log_lines = xcom_log_lines

    def execute(self, context: Context) -> Any:
        return self._run(context)

    def poke(self, context: Context) -> bool:
        if self._active_runner:
            return self._active_runner.poke(reschedule=self.reschedule)
        status = self._hook(Fallback()).job(str(self.handle)).status()  # Other code is calling, and not `execute`.
        if status.error:
            raise exception_for(status.error)
        return status.ended

    def _run(self, context: Context, event: Mapping[str, Any] | None = None) -> Any:
        self._follow_fallback(context)
        self._active_runner = self._runner(context, event)
        try:
            return self._active_runner.sense(self._handle, lambda: BaseSensorOperator.execute(self, context))
        except JobFailed as error:
            if self.soft_fail or self.never_fail:
                raise AirflowSkipException(f"Skipping, as the job failed: {error}") from error
            raise

    def _follow_fallback(self, context: Context) -> None:
        """If an upstream task sent the job to one of its fallbacks, look there and not where the sensor was told to."""
        ti: Any = context["ti"]
        for task in self.upstream_list:
            arguments = getattr(task, "partial_kwargs", None)
            if (arguments or vars(task)).get("fallbacks") is None:
                continue
            # A mapped task gives a list of attempts for each index.
            pulled = ti.xcom_pull(task_ids=task.task_id, key="attempts") or ()
            for attempt in chain.from_iterable([each] if isinstance(each, Mapping) else each or () for each in pulled):
                if attempt["handle"] == self._handle and attempt.get("fallback"):
                    self.torchx_conn_id, self.scheduler = attempt["torchx_conn_id"], None
                    self.cfg = Fallback(cfg=attempt["cfg"]).laid_over(self.cfg)

    def _settings(self) -> Settings:
        settings = super()._settings()
        if settings.timeout and settings.timeout.seconds <= self.timeout:
            return settings
        error = AirflowSensorTimeout(f"{self._handle} has not ended within the sensor's timeout of {self.timeout:g} s")
        return settings._replace(timeout=Timeout(self.timeout, error))

    def _hook(self, fallback: Fallback) -> TorchXHook:
        return super()._hook(fallback).for_handle(self.handle)  # type: ignore[arg-type]

    @property
    def _handle(self) -> str:
        return str(self.handle).strip()

    @property
    def _owns_job(self) -> bool:
        return self.cancel_on_kill
