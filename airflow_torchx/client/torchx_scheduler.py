"""A ``ClusterClient`` as a TorchX ``Scheduler``, for ``Runner`` and all that is built on it."""

import builtins
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler, Stream
from torchx.specs import NONE, AppDef, AppDryRunInfo, AppState, ReplicaStatus, Role, RoleStatus, runopts
from torchx.workspace.api import WorkspaceMixin

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.factory import client_for, shared_client
from airflow_torchx.client.room import start_when_there_is_room
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import SESSION, new_key
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.paths import on_worker
from airflow_torchx.models.status import JobStatus, headline
from airflow_torchx.models.workspace import snapshot
from airflow_torchx.runtime.record import replica_name

_WORKSPACE = "airflow_torchx.workspace"


class _Request(NamedTuple):
    client: ClusterClient
    job: JobSpec
    key: str


class TorchXScheduler(WorkspaceMixin[None], Scheduler):  # type: ignore[type-arg]
    """Wraps a client in TorchX's ``Scheduler`` interface.

    :param client: The client of the cluster that jobs go to, unless their ``cfg`` names another.
    :param build_spec: Checks an ``AppDef``, and adds the cluster's defaults to it.
    """

    def __init__(self, client: ClusterClient, build_spec: Callable[[AppDef, Cluster], JobSpec]) -> None:
        Scheduler.__init__(self, client.cluster.scheduler, SESSION)
        self.client, self._build_job = client, build_spec
        #: The clusters of the jobs whose ``cfg`` sent them elsewhere, such as to another Ray dashboard.
        self._elsewhere: dict[str, Cluster] = {}

    def describe(self, app_id: str) -> DescribeAppResponse | None:
        status = self._client_of(app_id).statuses([app_id])[app_id]
        return _description(app_id, status) if status.exists else None

    def list(self, cfg: Mapping[str, Any] | None = None) -> builtins.list[ListAppResponse]:
        statuses = self.client.statuses([manifest["app_id"] for manifest in self.client.manifests()])
        return [ListAppResponse(app_id, status.state, status.handle) for app_id, status in statuses.items()]

    def log_iter(
        self,
        app_id: str,
        role_name: str,
        k: int = 0,
        regex: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        should_tail: bool = False,
        streams: Stream | None = None,
    ) -> Iterable[str]:
        if since or until:
            raise InvalidJob("since and until cannot be honoured, as log lines carry no time; filter with regex")
        stream = Stream(streams or Stream.COMBINED).value
        return self._client_of(app_id).lines(
            app_id, replica_name(role_name, k), stream, regex=regex, follow=should_tail
        )

    def build_workspace_and_update_role(self, role: Role, workspace: str, cfg: Mapping[str, Any]) -> None:
        """Note the folder, which is sent with the job. No image is built."""
        role.metadata[_WORKSPACE] = workspace

    def schedule(self, dryrun_info: AppDryRunInfo[_Request]) -> str:
        client, job, key = dryrun_info.request
        app_id = start_when_there_is_room(client, job, key).app_id
        if client.cluster.identity != self.client.cluster.identity:
            self._elsewhere[app_id] = client.cluster
        return app_id

    def _submit_dryrun(self, app: AppDef, cfg: Mapping[str, Any]) -> AppDryRunInfo[_Request]:
        cluster = self.client.cluster
        client = client_for(replace(cluster, options=cluster.options.updated(cfg)))
        job = self._build_job(app, client.cluster)
        if not job.workspace and _WORKSPACE in app.roles[0].metadata:
            job = replace(job, workspace=snapshot(on_worker(app.roles[0].metadata[_WORKSPACE], None)))
        request = _Request(client, job, new_key(app.name))
        text = client.preview(request.job, request.key)
        return AppDryRunInfo(request, lambda _: text)

    def _cancel_existing(self, app_id: str) -> None:
        self._client_of(app_id).stop(app_id)

    def _client_of(self, app_id: str) -> ClusterClient:
        return shared_client(self._elsewhere[app_id]) if app_id in self._elsewhere else self.client

    def _run_opts(self) -> runopts:
        opts = runopts()
        for name, field in type(self.client.cluster.options).model_fields.items():
            # Our own parser takes each value as people type it, so TorchX is told to let any through.
            opts.add(name, type_=_Anything, help=field.description or name)
        return opts

    def _validate(self, app: AppDef, scheduler: str, cfg: object = None) -> None:
        """Accept a role with no resource, which TorchX would refuse. The site's defaults then apply."""


class _AcceptsAll(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return True


class _Anything(str, metaclass=_AcceptsAll):
    pass


def _description(app_id: str, status: JobStatus) -> DescribeAppResponse:
    error, roles = status.error, []
    for role, replicas in groupby(status.replicas, key=lambda replica: replica["role"]):
        statuses = [
            ReplicaStatus(each["replica"], AppState[each["state"]], role, each["host"] or "") for each in replicas
        ]
        roles.append(RoleStatus(role, statuses))
    return DescribeAppResponse(
        app_id=app_id,
        state=status.state,
        num_restarts=status.restarts,
        msg=headline(error) if error else status.reason,
        structured_error_msg=json.dumps(error) if error else NONE,
        roles_statuses=roles,
        roles=[Role(name=role.role, image="", num_replicas=len(role.replicas)) for role in roles],
    )
