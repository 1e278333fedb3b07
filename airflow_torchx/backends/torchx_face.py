"""A backend as a TorchX ``Scheduler``, for ``Runner`` and all that is built on it."""

from __future__ import annotations

import builtins
import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler, Stream
from torchx.specs import NONE, AppDef, AppDryRunInfo, AppState, ReplicaStatus, Role, RoleStatus, runopts
from torchx.workspace.api import WorkspaceMixin

from airflow_torchx.backends.client import ClusterClient
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import SESSION, new_key
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.options import Options
from airflow_torchx.models.paths import on_worker
from airflow_torchx.models.status import JobStatus, headline
from airflow_torchx.models.workspace import snapshot
from airflow_torchx.runtime.record import replica_name

_WORKSPACE = "airflow_torchx.workspace"


class _Request(NamedTuple):
    backend: ClusterClient
    job: JobSpec
    key: str


class TorchXFace(ClusterClient, WorkspaceMixin[None], Scheduler):  # type: ignore[type-arg]
    options_type: ClassVar[type[Options]]

    @abstractmethod
    def __init__(self, cluster: Cluster) -> None:
        Scheduler.__init__(self, cluster.scheduler, SESSION)
        self.cluster = cluster
        #: Makes a job of a Runner's AppDef. The hook puts its own here, which checks it and adds the defaults.
        self.define: Callable[[AppDef, Cluster], JobSpec] = lambda app, _: JobSpec(app)
        #: The backends of the jobs whose ``cfg`` sent them elsewhere, such as to another Ray dashboard.
        self._elsewhere: dict[str, ClusterClient] = {}

    def describe(self, app_id: str) -> DescribeAppResponse | None:
        return self.describe_many([app_id])[app_id]

    def describe_many(self, app_ids: Sequence[str]) -> dict[str, DescribeAppResponse | None]:
        """Describe many jobs for the price of one."""
        statuses: dict[str, JobStatus] = {}
        for backend in {self._backend_of(app_id) for app_id in app_ids}:
            statuses |= backend.statuses([app_id for app_id in app_ids if self._backend_of(app_id) is backend])
        return {app_id: _description(app_id, status) if status.exists else None for app_id, status in statuses.items()}

    def list(self, cfg: Mapping[str, Any] | None = None) -> builtins.list[ListAppResponse]:
        statuses = self.statuses([manifest["app_id"] for manifest in self.manifests()])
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
        return self._backend_of(app_id).lines(
            app_id, replica_name(role_name, k), stream, regex=regex, follow=should_tail
        )

    def build_workspace_and_update_role(self, role: Role, workspace: str, cfg: Mapping[str, Any]) -> None:
        """No image is built: the folder travels with the job."""
        role.metadata[_WORKSPACE] = workspace

    def schedule(self, dryrun_info: AppDryRunInfo[_Request]) -> str:
        backend, job, key = dryrun_info.request
        app_id = backend.start(job, key).app_id
        if backend.cluster.identity != self.cluster.identity:
            same = (each for each in self._elsewhere.values() if each.cluster.identity == backend.cluster.identity)
            self._elsewhere[app_id] = next(same, backend)
        return app_id

    def _submit_dryrun(self, app: AppDef, cfg: Mapping[str, Any]) -> AppDryRunInfo[_Request]:
        backend = type(self)(replace(self.cluster, options=self.cluster.options.updated(cfg)))
        job = self.define(app, backend.cluster)
        if not job.workspace and _WORKSPACE in app.roles[0].metadata:
            job = replace(job, workspace=snapshot(on_worker(app.roles[0].metadata[_WORKSPACE], None)))
        request = _Request(backend, job, new_key(app.name))
        text = backend.preview(request.job, request.key)
        return AppDryRunInfo(request, lambda _: text)

    def _cancel_existing(self, app_id: str) -> None:
        self._backend_of(app_id).stop(app_id)

    def _backend_of(self, app_id: str) -> ClusterClient:
        return self._elsewhere.get(app_id, self)

    def _run_opts(self) -> runopts:
        opts = runopts()
        for name, field in self.options_type.model_fields.items():
            # Our own parser takes each value as people type it, so TorchX is told to let any through.
            opts.add(name, type_=_Anything, help=field.description or name)
        return opts

    def _validate(self, app: AppDef, scheduler: str, cfg: object = None) -> None:
        """TorchX insists on a resource here. We leave a missing size to the site."""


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
