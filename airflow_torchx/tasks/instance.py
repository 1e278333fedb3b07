"""The running task instance, as the life cycle sees it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.sdk import NEVER_EXPIRE, RetryAction  # type: ignore[attr-defined]
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout, AirflowSkipException
from airflow.sdk.execution_time.context import context_to_airflow_vars
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.sdk.log import mask_secret

from airflow_torchx import exceptions
from airflow_torchx.core.cluster import Cluster
from airflow_torchx.core.job import JobSpec
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.hooks.masking import with_masked_values
from airflow_torchx.schedulers import OURS
from airflow_torchx.schedulers.backend import Backend
from airflow_torchx.schedulers.commands import CommandMissing
from airflow_torchx.tasks.kill import KillSwitch
from airflow_torchx.tasks.ledger import STORE_KEY, Place, Turn
from airflow_torchx.transport.refusal import LoginRefused

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

_LABELS = ("dag_id", "task_id", "run_id", "map_index", "try_number")

_called: dict[tuple[object, int, str], BaseOperator] = {}


class InvalidJob(exceptions.InvalidJob, AirflowFailException):
    """A refusal, as a task raises it: Airflow does not retry it."""


def as_raised(error: BaseException, *, has_job: bool) -> BaseException:
    """Return the exception with which a task fails, which tells Airflow whether to retry it."""
    if has_job and isinstance(error, LoginRefused | CommandMissing):  # It has worked before, so it may again.
        return exceptions.ClusterUnreachable(*error.args)
    return InvalidJob(*error.args) if isinstance(error, exceptions.InvalidJob) else error


def hook_at(place: Place) -> TorchXHook:
    """Return a hook on the very cluster that a job went to."""
    hook = TorchXHook(place.conn_id, place.scheduler, place.cfg)
    if place.conn_id is None:
        hook._connection = None  # A default connection that was made since is another cluster.
    return hook


def state_of(ti: Any) -> str | None:
    """Ask Airflow for a task instance's state now. None if it was cleared, or is gone."""
    found = RuntimeTaskInstance.get_task_states(ti.dag_id, ti.map_index, [ti.task_id], run_ids=[ti.run_id])
    state = next(iter(found.get(ti.run_id, {}).values()), None)
    return state and str(getattr(state, "value", state))


def _store_key(operator: BaseOperator, ti: Any) -> str:
    """Operators that another task calls share its store. Two of one name would take each other's job for their own."""
    if operator.task_id == ti.task_id:
        return STORE_KEY
    if _called.setdefault((ti.id, ti.try_number, operator.task_id), operator) is not operator:
        raise InvalidJob(f"task_id={operator.task_id!r} has already run a job in this task; give each operator its own")
    return f"{STORE_KEY}:{operator.task_id}"


class Instance:
    def __init__(self, operator: BaseOperator, context: Context, switch: KillSwitch) -> None:
        self._operator, self._context, self._switch = operator, context, switch
        self.ti: Any = context["ti"]
        self.name = operator.task_id
        self.turn = Turn(
            try_number=self.ti.try_number,
            max_tries=self.ti.max_tries,
            retries=operator.retries or 0,
            clears=getattr(context.get("dag_run"), "clear_number", 0),
        )
        self._key = _store_key(operator, self.ti)
        self._backends: dict[str, Backend] = {}

    def undisturbed(self) -> AbstractContextManager[None]:
        """Hold ``Killed`` back. Raised within a call to Airflow, it would leave that call's answer to the next one."""
        return self._switch.armed(False)

    def load(self) -> object:
        with self.undisturbed():
            return self._context["task_state_store"].get(self._key)

    def save(self, ledger: dict[str, Any]) -> None:
        with self.undisturbed():
            self._context["task_state_store"].set(self._key, ledger, retention=NEVER_EXPIRE)

    def say(self, line: str) -> None:
        self._operator.log.info("%s", line)

    def announce(self, handle: str) -> None:
        # Airflow pushes a task's links only when it leaves its worker.
        links = {
            link.xcom_key: link.get_link(self._operator, ti_key=self.ti) for link in self._operator.operator_extra_links
        }
        self.push({"handle": handle, **links})

    def stamped(self, job: JobSpec, cluster: Cluster) -> JobSpec:
        """Return the job with what only Airflow knows: who asked, its context's variables, and what is secret."""
        variables = context_to_airflow_vars(self._context, in_env_var_format=True)
        escaped = {name: value.replace("$", "$$") for name, value in variables.items()}
        roles = [replace(role, env={**escaped, **role.env}) for role in job.app.roles]
        labels = {name: str(getattr(self.ti, name)) for name in _LABELS}
        job = with_masked_values(replace(job, app=replace(job.app, roles=roles), labels=labels), cluster)
        for secret in job.all_secrets:
            mask_secret(secret)
        return job

    def push(self, values: Mapping[str, Any]) -> None:
        if self._operator.do_xcom_push:
            with self.undisturbed():
                for key, value in values.items():
                    self.ti.xcom_push(key, value)

    def locate(self, hook: TorchXHook, *, has_job: bool) -> Place:
        """Return the place of a hook's cluster, and use that hook for it from now on."""
        with self._finding_cluster(has_job):
            cluster, connection = hook._cluster, hook._connection
        cfg = cluster.options.whereabouts()
        if cluster.scheduler in OURS and "job_root" in cluster.options.locating:
            cfg["job_root"] = cluster.job_root  # Also the default, as the connection may gain another.
        place = Place(conn_id=connection.conn_id if connection else None, scheduler=cluster.scheduler, cfg=cfg)
        self._backends[place.model_dump_json()] = hook._backend
        return place

    def backend(self, place: Place) -> Backend:
        key = place.model_dump_json()
        if key not in self._backends:
            with self._finding_cluster(has_job=True):
                self._backends[key] = hook_at(place)._backend
        return self._backends[key]

    @contextmanager
    def _finding_cluster(self, has_job: bool) -> Iterator[None]:
        try:
            with self.undisturbed():
                yield
        except exceptions.InvalidJob as error:
            if not has_job:
                raise
            # Airflow also says that a connection does not exist when its own API is down. That deserves a retry.
            raise exceptions.ClusterUnreachable(f"the cluster of this task's job cannot be found: {error}") from None

    def will_retry(self, error: BaseException, turn: Turn | None = None) -> bool:
        """Foresee whether Airflow gives the task another try after this error, in this try or in that of ``turn``."""
        policy, turn = self._operator.retry_policy, turn or self.turn
        if turn.is_last or isinstance(error, AirflowFailException | AirflowSensorTimeout | AirflowSkipException):
            return False
        with self.undisturbed(), suppress(Exception):  # Airflow, too, retries where a policy raises.
            decision = policy and policy.evaluate(error, turn.try_number, turn.max_tries, self._context)
            return not (decision and decision.action == RetryAction.FAIL)
        return True
