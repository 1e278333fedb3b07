"""The running task instance, behind the life cycle's ``Task`` protocol. That is where its methods are described."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, NoReturn

from airflow.sdk import NEVER_EXPIRE, BaseOperator, Context, RetryAction, Variable, conf  # type: ignore[attr-defined]
from airflow.sdk import exceptions as airflow

from airflow_torchx import exceptions
from airflow_torchx._compat.secrets import masked_parts
from airflow_torchx._compat.task import state_of, trace_of
from airflow_torchx.backends import NATIVE_SCHEDULERS
from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.backends.commands import CommandMissing
from airflow_torchx.hooks.storage import open_address
from airflow_torchx.hooks.torchx import TorchXHook, hook_for_cluster
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.staging import Location
from airflow_torchx.models.status import Attempt
from airflow_torchx.models.usage_summary import usage_summary_of
from airflow_torchx.runtime.text import MASK
from airflow_torchx.spec.fallbacks import Fallback
from airflow_torchx.spec.implicit_local import ConnectionNotFound
from airflow_torchx.task.cleanup import REFUSED
from airflow_torchx.task.decisions import killed_on_purpose
from airflow_torchx.task.interface import Settings
from airflow_torchx.task.sigterm import KillSwitch
from airflow_torchx.task.state import LAST_JOB_KEY, STORE_KEY, ClusterRef, SubmittedJob, TryInfo
from airflow_torchx.transport.errors import LoginRefused
from airflow_torchx.triggers import TorchXTrigger, stored_cursor
from airflow_torchx.triggers.connections import encrypt_connection
from airflow_torchx.triggers.task_log import set_aside_trigger_logs
from airflow_torchx.worker import timeout_alarm
from airflow_torchx.worker.job_metrics import JobMetrics
from airflow_torchx.worker.lineage import fill_asset_events
from airflow_torchx.worker.task_context import task_identity

#: Seconds past the deadline at which Airflow's scheduler wakes a deferred task, if no triggerer has.
_DEFERRAL_MARGIN = 30.0
_NOT_RETRIED = (airflow.AirflowFailException, airflow.AirflowSensorTimeout, airflow.AirflowSkipException)

_nested_operators: dict[tuple[object, int, str], BaseOperator] = {}


class InvalidJob(exceptions.InvalidJob, airflow.AirflowFailException):
    """The job was refused. Airflow does not retry the task."""


class JobCancelled(exceptions.JobCancelled, airflow.AirflowFailException):
    """A person cancelled the job. Airflow does not retry the task."""


class OutputMissing(exceptions.OutputMissing, airflow.AirflowFailException):
    """The job did not write an output. Airflow does not retry the task."""


def _store_key(operator: BaseOperator, ti: Any) -> str:
    """Return the key of the task state. Operators that another task calls share its store, so each has its own key."""
    if operator.task_id == ti.task_id:
        return STORE_KEY
    if _nested_operators.setdefault((ti.id, ti.try_number, operator.task_id), operator) is not operator:
        raise InvalidJob(f"task_id={operator.task_id!r} has already run a job in this task; give each operator its own")
    return f"{STORE_KEY}:{operator.task_id}"


@dataclass
class AirflowTask:
    operator: BaseOperator
    context: Context
    kill_switch: KillSwitch
    make_hook: Callable[[Fallback], TorchXHook]
    parse_settings: Callable[[], Settings]
    owns_job: bool
    returns_outputs: bool

    suspensions: tuple[type[BaseException], ...] = (airflow.TaskDeferred, airflow.AirflowRescheduleException)
    timeout_error: type[BaseException] = airflow.AirflowTaskTimeout
    killed_error: type[BaseException] = airflow.AirflowTaskTerminated

    def __post_init__(self) -> None:
        self._ti: Any = self.context["ti"]
        self._key = _store_key(self.operator, self._ti)
        #: Keeps each connection as it was first read.
        self._hooks: dict[str, TorchXHook] = {}
        self.name = self.operator.task_id
        self.try_info = TryInfo(
            try_number=self._ti.try_number,
            max_tries=self._ti.max_tries,
            retries=self.operator.retries or 0,
            clears=getattr(self.context.get("dag_run"), "clear_number", 0),
            trace=trace_of(self._ti),
        )

    @cached_property
    def identity(self) -> str:
        with self.kill_switch.held():
            return task_identity(self.context, self._key)

    @cached_property
    def settings(self) -> Settings:
        return self.parse_settings()

    def load_state(self) -> object:
        with self.kill_switch.held():
            return self.context["task_state_store"].get(self._key)

    def save_state(self, state: dict[str, Any]) -> None:
        with self.kill_switch.held():
            self.context["task_state_store"].set(self._key, state, retention=NEVER_EXPIRE)

    def get_variable(self, name: str) -> str | None:
        with self.kill_switch.held():
            # For one that does not exist, Airflow would ask every secrets backend, and log an error.
            return Variable.get(name) if name in Variable.keys(name) else None

    def set_variable(self, name: str, value: str, description: str) -> None:
        with self.kill_switch.held():
            Variable.set(name, value, description)

    def airflow_state(self) -> str | None:
        return state_of(self._ti)

    def log(self, line: str) -> None:
        self.operator.log.info("%s", line)

    def push_handle(self, handle: str) -> None:
        # Airflow pushes a task's links only when it leaves its worker.
        links = self.operator.operator_extra_links
        urls = {link.xcom_key: link.get_link(self.operator, ti_key=self._ti) for link in links}
        self._push({"handle": handle, **urls})

    def push_outputs(self, outputs: dict[str, Any], *, failed: bool) -> None:
        if line := usage_summary_of(outputs):
            self.log(line)
        if not failed:
            fill_asset_events(self.operator.outlets, self.context, outputs)
        if (error := outputs["error"]) and error["kind"] == REFUSED:  # It may quote an argument.
            for secret in masked_parts(error["message"]):
                error["message"] = error["message"].replace(secret, MASK)
        # Only on success does Airflow push the return value, and with `multiple_outputs` each of its keys.
        if failed and self.returns_outputs:
            self._push({**outputs, "return_value": outputs})
        elif not (self.returns_outputs and self.operator.multiple_outputs):
            self._push(outputs)

    def push_last_job(self, attempt: Attempt) -> None:
        self._push({LAST_JOB_KEY: attempt})

    def count_ended_job(self, attempt: Attempt, cluster: ClusterRef) -> None:
        JobMetrics(self._ti, cluster.conn_id).job_ended(attempt)

    def count_resubmit(self, kind: str, cluster: ClusterRef) -> None:
        JobMetrics(self._ti, cluster.conn_id).job_resubmitted(kind)

    def find_cluster(self, *, has_job: bool, fallback: Fallback) -> tuple[ClusterRef, ClusterClient]:
        hook = self.make_hook(fallback)
        with self._reading_connection(has_job=has_job):
            cluster, connection = hook.cluster, hook.connection
        cfg = cluster.options.lookup_cfg()
        if cluster.scheduler in NATIVE_SCHEDULERS and "job_root" in cluster.options.lookup_keys:
            cfg["job_root"] = cluster.job_root  # Also the default, as the connection may gain another.
        ref = ClusterRef(conn_id=connection.conn_id if connection else None, scheduler=cluster.scheduler, cfg=cfg)
        self._hooks[ref.model_dump_json()] = hook
        return ref, hook.client

    def client(self, cluster: ClusterRef) -> ClusterClient:
        with self._reading_connection(has_job=True):
            return self._hook(cluster).client

    def open_address(self, address: str) -> Location:
        with self.kill_switch.held():
            return open_address(address)

    def triggerer_can_follow(self, cluster: Cluster) -> bool:
        """The triggerer and the tab run as Airflow's own user, who has another home, queue and credentials."""
        user = self.operator.run_as_user or conf.get("core", "default_impersonation", fallback=None)
        # Airflow changes the user with sudo, unless the worker is that user already.
        same_user = not user or os.environ.get("SUDO_USER", user) == user
        if same_user or cluster.scheduler == "ray" or (cluster.endpoint.host and cluster.endpoint.login):
            return True
        self.operator.log.warning(
            f"The job belongs to the user {user!r}, so the triggerer and the TorchX tab cannot follow it, and this "
            "task waits on its worker. To change that, give the connection a host and a login"
        )
        return False

    def defer(
        self, job: SubmittedJob, cursor: dict[str, Any], deadline: float | None, start_by: float | None
    ) -> NoReturn:
        has_team = getattr(self.context["dag_run"], "team_name", None)
        connection = self._hook(job.cluster).connection if has_team else None
        trigger = TorchXTrigger(
            handle=str(job.handle),
            place=job.cluster.model_dump(mode="json"),
            cursor=cursor,
            interval=self.settings.poll_interval,
            deferred_at=time.time(),
            deadline=deadline,
            owns_job=self.owns_job,
            host=job.host,
            start_by=start_by,
            refused=job.refused,
            connection=encrypt_connection(connection) if connection else None,
        )
        set_aside_trigger_logs(self._ti)
        with self.kill_switch.held():
            stored_cursor.store_cursor(self._ti, trigger.deferred_at, cursor)
            # A kill only reaches the worker with its next heartbeat, and a task that was killed gets no trigger.
            if killed_on_purpose(self.airflow_state()):
                self.operator.on_kill()
        timeout = timedelta(seconds=deadline - time.time() + _DEFERRAL_MARGIN) if deadline else None
        self.operator.defer(trigger=trigger, method_name="execute_complete", timeout=timeout)

    def before_suspension(self) -> None:
        # The links are pushed already. Airflow would do it again while the task may be due on another worker.
        self.operator.operator_extra_links = ()

    def take_cursor(self, *, read: bool) -> dict[str, Any] | None:
        with self.kill_switch.held():
            return stored_cursor.take_cursor(self._ti, read=read)

    def shorten_alarm(self, seconds: float) -> None:
        timeout_alarm.bring_forward(seconds)

    def cancel_alarm(self) -> None:
        if self.operator.execution_timeout:
            timeout_alarm.switch_off()

    def to_airflow_error(self, error: BaseException, *, has_job: bool) -> BaseException:
        if isinstance(error, exceptions.JobCancelled):
            return JobCancelled(*error.args)
        if isinstance(error, exceptions.OutputMissing):
            return OutputMissing(*error.args)
        # A secrets backend that is down hides connections, and a login that has worked before may work again.
        if isinstance(error, ConnectionNotFound) or (has_job and isinstance(error, LoginRefused | CommandMissing)):
            return exceptions.ClusterUnreachable(*error.args)
        return InvalidJob(*error.args) if isinstance(error, exceptions.InvalidJob) else error

    def will_retry(self, error: BaseException, try_info: TryInfo | None = None) -> bool:
        policy, try_info = self.operator.retry_policy, try_info or self.try_info
        if try_info.is_last or isinstance(error, _NOT_RETRIED):
            return False
        with self.kill_switch.held(), suppress(Exception):  # Airflow, too, retries where a policy raises.
            decision = policy and policy.evaluate(error, try_info.try_number, try_info.max_tries, self.context)
            return not (decision and decision.action == RetryAction.FAIL)
        return True

    def _push(self, values: Mapping[str, Any]) -> None:
        if self.operator.do_xcom_push:
            with self.kill_switch.held():
                for key, value in values.items():
                    self._ti.xcom_push(key, value)

    def _hook(self, cluster: ClusterRef) -> TorchXHook:
        key = cluster.model_dump_json()
        if key not in self._hooks:
            self._hooks[key] = hook_for_cluster(cluster)
        return self._hooks[key]

    @contextmanager
    def _reading_connection(self, *, has_job: bool) -> Iterator[None]:
        try:
            with self.kill_switch.held():
                yield
        except exceptions.InvalidJob as error:
            if not has_job:
                raise
            # Airflow also says that a connection does not exist when its own API is down. That deserves a retry.
            raise exceptions.ClusterUnreachable(f"the cluster of this task's job cannot be found: {error}") from None
