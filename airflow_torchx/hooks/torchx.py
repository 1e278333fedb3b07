"""The hook that submits and finds jobs on a cluster."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook

from airflow_torchx.backends import NATIVE_SCHEDULERS, canonical_name
from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.checks import check_job_root, check_login, check_python, check_scheduler
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job, statuses
from airflow_torchx.client.room import start_when_there_is_room
from airflow_torchx.exceptions import InvalidJob, TorchXError
from airflow_torchx.hooks.connections import find_connection, not_found, read_endpoint, saved_name
from airflow_torchx.hooks.masking import with_airflow_secrets
from airflow_torchx.hooks.storage import open_address
from airflow_torchx.models import parsers
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import SESSION, Handle, new_key
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.status import JobStatus
from airflow_torchx.spec import ConnectionFields, JobParams, build_spec, resolve_cluster
from airflow_torchx.task.state import ClusterRef

if TYPE_CHECKING:
    from torchx.runner import Runner
    from torchx.specs import AppDef

JOB_ARGUMENTS = tuple(field.name for field in fields(JobParams) if field.name != "defaulted")


class TorchXHook(BaseHook):
    """Submit jobs to one cluster, and find them again from any process.

    :param torchx_conn_id: The id of a connection of type ``torchx``. The default is ``torchx_default``, if that
        exists and ``scheduler`` does not name a different scheduler.
    :param scheduler: ``local``, ``slurm``, ``lsf``, ``ray``, or one of TorchX's own. The default is the
        connection's, then the one in ``.torchxconfig``, then ``local``.
    :param cfg: Scheduler options. They override the connection's.
    :param folder: The folder that holds ``.torchxconfig``, and from which relative paths start.
    """

    conn_name_attr = "torchx_conn_id"
    default_conn_name = "torchx_default"
    conn_type = "torchx"
    hook_name = "TorchX"

    def __init__(
        self,
        torchx_conn_id: str | None = None,
        scheduler: str | None = None,
        cfg: Mapping[str, Any] | None = None,
        *,
        folder: str | PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self.torchx_conn_id = torchx_conn_id
        self.scheduler = scheduler
        self.cfg = cfg
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self._by_scheduler: dict[str, TorchXHook] = {}

    def dryrun(self, app: AppDef | Mapping[str, Any] | None = None, **params: Any) -> str:
        """Return the request that ``submit`` would send to the scheduler, with secrets masked.

        :param app: As for ``submit``.
        :param params: As for ``submit``.
        """
        job = self._build_job(app, self.cluster, **params)
        return self.client.preview(job, new_key(job.app.name))

    def submit(self, app: AppDef | Mapping[str, Any] | None = None, key: str | None = None, **params: Any) -> Job:
        """Submit a job, and return it without waiting for it to start. At a limit on queued jobs, wait for room.

        :param app: An ``AppDef``, or a dict of its fields. Leave it out to describe the job in ``params``.
        :param key: An idempotency key. Calls with the same key return the same job, even from several processes at
            once. Without one, each call submits a new job.
        :param params: The arguments of ``TorchXOperator`` that describe a job, such as ``entrypoint``, ``component``,
            ``workspace`` and ``secret_env``.
        """
        if key is not None and not (isinstance(key, str) and key):
            raise InvalidJob(f"key={key!r} is not a key; pass some text, or None for a new job each time")
        job = self._build_job(app, self.cluster, **params)
        submission = start_when_there_is_room(self.client, job, key or new_key(job.app.name))
        return Job(self.client, self.client.handle(submission.app_id), open_address)

    def job(self, handle: str) -> Job:
        """Return a job that was submitted earlier, without contacting the cluster.

        :param handle: The job's handle, such as ``slurm://airflow/APP_ID``.
        """
        return Job(self.for_handle(handle).client, handle, open_address)

    def for_handle(self, handle: str) -> TorchXHook:
        """Return a hook on the same connection for the scheduler that a handle names.

        :param handle: A job's handle.
        """
        scheduler = canonical_name(Handle.parse(handle).scheduler)
        if self.scheduler and canonical_name(str(self.scheduler)) != scheduler:
            raise InvalidJob(f"handle={handle!r} is not a job of scheduler={self.scheduler!r}; leave scheduler out")
        return self._for_scheduler(scheduler)

    def statuses(self, handles: Iterable[str]) -> dict[str, JobStatus]:
        """Return the statuses of many jobs by handle, in one batch for each scheduler.

        :param handles: The jobs' handles.
        """
        if isinstance(handles, str):
            raise InvalidJob(f"handles={handles!r} is one handle; pass a list of them, or use job(handle).status()")
        batches: dict[TorchXHook, list[str]] = defaultdict(list)
        for handle in handles:
            batches[self.for_handle(handle)].append(handle)
        return {
            handle: status for hook, batch in batches.items() for handle, status in statuses(hook.client, batch).items()
        }

    def get_runner(self) -> Runner:
        """Return a TorchX ``Runner`` with our four schedulers on this connection, and TorchX's own for the rest."""
        from torchx.runner import Runner
        from torchx.schedulers import get_scheduler_factories

        from airflow_torchx.client.torchx_scheduler import TorchXScheduler

        def factory(scheduler: str, session_name: str, **_: object) -> TorchXScheduler:
            hook = self._for_scheduler(scheduler)
            return TorchXScheduler(hook.client, hook._build_job)

        factories: dict[str, Any] = {name: partial(factory, name) for name in (*NATIVE_SCHEDULERS, "local_cwd")}
        return Runner(SESSION, {**get_scheduler_factories(), **factories})

    def get_conn(self) -> Runner:
        """Return the same as ``get_runner``."""
        return self.get_runner()

    def test_connection(self) -> tuple[bool, str]:
        """Return whether the cluster can take a job, and a message. The connection form's Test button calls this."""
        conn_id = self.torchx_conn_id or self.default_conn_name
        name = saved_name(conn_id)
        try:
            client, scheduler = self.client, self.cluster.scheduler
            if scheduler not in NATIVE_SCHEDULERS:
                return True, f"TorchX has the scheduler {scheduler}; only a job can show whether its cluster answers"
            found = [check(client) for check in (check_login, check_job_root, check_python, check_scheduler)]
        except TorchXError as error:
            return False, f"{name}: {str(error).replace(conn_id, name)}"
        return True, f"{name}: {'; '.join(filter(None, found))}"

    @cached_property
    def cluster(self) -> Cluster:
        """The scheduler, address and options that result from the connection and the hook's arguments."""
        cluster = resolve_cluster(self.connection, scheduler=self.scheduler, cfg=self.cfg, folder=self.folder)
        conn_id = self.connection.conn_id if self.connection else None
        return replace(cluster, reread=partial(read_endpoint, conn_id)) if conn_id else cluster

    @cached_property
    def client(self) -> ClusterClient:
        """The client that talks to the cluster."""
        return client_for(self.cluster)

    @cached_property
    def connection(self) -> ConnectionFields | None:
        """The connection's fields, or None if the hook uses no connection."""
        found = find_connection(self.torchx_conn_id or self.default_conn_name)
        if self.torchx_conn_id and not found:
            raise not_found(self.torchx_conn_id)
        if self.torchx_conn_id or not found:
            return found
        # One connection is one cluster: scheduler="local" must not run on the default cluster's login node.
        wanted = self.scheduler and canonical_name(str(self.scheduler))
        return None if wanted and wanted != resolve_cluster(found, folder=self.folder).scheduler else found

    def _build_job(self, app: AppDef | Mapping[str, Any] | None, cluster: Cluster, /, **params: Any) -> JobSpec:
        for name in params.keys() - set(JOB_ARGUMENTS):
            raise InvalidJob(f"{name} is not an argument of a job; {parsers.suggestion(name, JOB_ARGUMENTS)}")
        if params.get("outputs"):
            raise InvalidJob("outputs are copied by a task; with the hook, wait for the job and call its download()")
        job = build_spec(
            JobParams(app=app, **params), cluster, folder=self.folder, default_name="job", open_address=open_address
        )
        return with_airflow_secrets(job, cluster)

    def _for_scheduler(self, scheduler: str) -> TorchXHook:
        scheduler = canonical_name(scheduler)
        if scheduler == self.scheduler:
            return self
        if scheduler not in self._by_scheduler:
            self._by_scheduler[scheduler] = TorchXHook(self.torchx_conn_id, scheduler, self.cfg, folder=self.folder)
        return self._by_scheduler[scheduler]


def hook_for_cluster(ref: ClusterRef, team_connection: ConnectionFields | None = None) -> TorchXHook:
    """Return a hook for the cluster that a job was submitted to.

    :param ref: The cluster, as the task state stores it.
    :param team_connection: The connection, if it belongs to a team. Outside a task, a hook cannot look that up.
    """
    hook = TorchXHook(ref.conn_id, ref.scheduler, ref.cfg)
    if team_connection:
        hook.connection = team_connection
        hook.cluster = replace(hook.cluster, reread=None)  # It would find another connection with this id.
    elif ref.conn_id is None:
        hook.connection = None  # A default connection that was added after the submission is another cluster.
    return hook
