"""The running task instance, as the life cycle sees it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from airflow.sdk import NEVER_EXPIRE, RetryAction, conf  # type: ignore[attr-defined]
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout, AirflowSkipException
from airflow.sdk.log import mask_secret

from airflow_torchx import exceptions
from airflow_torchx._compat.task import context_variables, loop_index, trace_of
from airflow_torchx.backends import NATIVE_SCHEDULERS
from airflow_torchx.backends.client import ClusterClient
from airflow_torchx.backends.commands import CommandMissing
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.hooks.masking import with_masked_values
from airflow_torchx.hooks.torchx import hook_at
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.spec import ConnectionFields
from airflow_torchx.spec.fallback import ConnectionNotFound
from airflow_torchx.task.state import STORE_KEY, ClusterRef, TryInfo
from airflow_torchx.transport.errors import LoginRefused
from airflow_torchx.worker.sigterm import KillSwitch

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

_LABELS = ("dag_id", "task_id", "run_id", "map_index", "try_number")

_called: dict[tuple[object, int, str], BaseOperator] = {}


class InvalidJob(exceptions.InvalidJob, AirflowFailException):
    """A refusal, as a task raises it: Airflow does not retry it."""


class JobCancelled(exceptions.JobCancelled, AirflowFailException):
    """A person's cancel, as a task raises it: Airflow does not retry it."""


def as_raised(error: BaseException, *, has_job: bool) -> BaseException:
    """Return the exception with which a task fails, which tells Airflow whether to retry it."""
    if isinstance(error, exceptions.JobCancelled):
        return JobCancelled(*error.args)
    # A secrets backend that is down hides connections, and a login that has worked before may work again.
    if isinstance(error, ConnectionNotFound) or (has_job and isinstance(error, LoginRefused | CommandMissing)):
        return exceptions.ClusterUnreachable(*error.args)
    return InvalidJob(*error.args) if isinstance(error, exceptions.InvalidJob) else error


def _identity(context: Context, store_key: str) -> str:
    """Return the name under which a cluster finds a task instance's jobs. Several Airflows may share that cluster."""
    ti = context["ti"]
    addresses = (("api", "base_url"), ("core", "execution_api_server_url"), ("core", "dags_folder"))
    airflow = next(filter(None, (conf.get(*option, fallback=None) for option in addresses)), None)
    # A run that was deleted and made again under the same id is another run.
    run = ti.dag_id, ti.run_id, context["dag_run"].run_after.timestamp()
    parts = airflow, *run, ti.task_id, ti.map_index, loop_index(context), store_key
    return f"{ti.task_id}/{sha256(json.dumps(parts).encode()).hexdigest()[:32]}"


def _store_key(operator: BaseOperator, ti: Any) -> str:
    """Operators that another task calls share its store. Two of one name would take each other's job for their own."""
    if operator.task_id == ti.task_id:
        return STORE_KEY
    if _called.setdefault((ti.id, ti.try_number, operator.task_id), operator) is not operator:
        raise InvalidJob(f"task_id={operator.task_id!r} has already run a job in this task; give each operator its own")
    return f"{STORE_KEY}:{operator.task_id}"


class AirflowTask:
    def __init__(self, operator: BaseOperator, context: Context, switch: KillSwitch) -> None:
        self._operator, self._context, self._switch = operator, context, switch
        self.ti: Any = context["ti"]
        self.name = operator.task_id
        self.turn = TryInfo(
            try_number=self.ti.try_number,
            max_tries=self.ti.max_tries,
            retries=operator.retries or 0,
            clears=getattr(context.get("dag_run"), "clear_number", 0),
            trace=trace_of(self.ti),
        )
        self._key = _store_key(operator, self.ti)
        self.identity = _identity(context, self._key)
        self._hooks: dict[str, TorchXHook] = {}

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
        variables = context_variables(self._context)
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

    def locate(self, hook: TorchXHook, *, has_job: bool) -> ClusterRef:
        """Return the place of a hook's cluster, and use that hook for it from now on."""
        with self._finding_cluster(has_job):
            cluster, connection = hook.cluster, hook.connection
        cfg = cluster.options.lookup_cfg()
        if cluster.scheduler in NATIVE_SCHEDULERS and "job_root" in cluster.options.lookup_keys:
            cfg["job_root"] = cluster.job_root  # Also the default, as the connection may gain another.
        place = ClusterRef(conn_id=connection.conn_id if connection else None, scheduler=cluster.scheduler, cfg=cfg)
        self._hooks[place.model_dump_json()] = hook
        return place

    def client(self, place: ClusterRef) -> ClusterClient:
        with self._finding_cluster(has_job=True):
            return self._hook(place).client

    def team_connection(self, place: ClusterRef) -> ConnectionFields | None:
        """Return the place's connection if the task belongs to a team."""
        return self._hook(place).connection if getattr(self._context["dag_run"], "team_name", None) else None

    def _hook(self, place: ClusterRef) -> TorchXHook:
        key = place.model_dump_json()
        if key not in self._hooks:
            self._hooks[key] = hook_at(place)
        return self._hooks[key]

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

    def will_retry(self, error: BaseException, turn: TryInfo | None = None) -> bool:
        """Foresee whether Airflow gives the task another try after this error, in this try or in that of ``turn``."""
        policy, turn = self._operator.retry_policy, turn or self.turn
        if turn.is_last or isinstance(error, AirflowFailException | AirflowSensorTimeout | AirflowSkipException):
            return False
        with self.undisturbed(), suppress(Exception):  # Airflow, too, retries where a policy raises.
            decision = policy and policy.evaluate(error, turn.try_number, turn.max_tries, self._context)
            return not (decision and decision.action == RetryAction.FAIL)
        return True
