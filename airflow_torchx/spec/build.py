"""A task's arguments as one checked ``JobSpec``."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torchx.specs import AppDef, Role
from torchx.version import TORCHX_IMAGE

from airflow_torchx.backends import NATIVE_SCHEDULERS
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import appdef, typed
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec, restart_policy, spares
from airflow_torchx.models.paths import on_worker
from airflow_torchx.models.recovery import read_recovery
from airflow_torchx.models.workspace import snapshot
from airflow_torchx.runtime import macros
from airflow_torchx.spec import fallback, roles
from airflow_torchx.spec.apps import read_app
from airflow_torchx.spec.components import call_component
from airflow_torchx.spec.entrypoint import entrypoint_role
from airflow_torchx.spec.params import ROLE_FIELDS, JobParams
from airflow_torchx.spec.torchxconfig import TorchXConfig

log = logging.getLogger(__name__)

#: Each form, and the arguments that mean nothing without it.
_FORMS: Mapping[str, tuple[str, ...]] = {
    "entrypoint": ("args", *ROLE_FIELDS),
    "component": ("component_args",),
    "app": (),
    "script": ("args",),
}


def build_job(params: JobParams, cluster: Cluster, *, folder: Path | None, default_name: str) -> JobSpec:
    """Return the job that a task means, or raise ``InvalidJob``. ``folder`` is the DAG file's."""
    config = TorchXConfig.find(folder)
    form = _form(params, config)
    job = JobSpec(
        app=AppDef(default_name),
        secret_env=roles.environment("secret_env", params.secret_env),
        workdir=params.read("workdir", typed.text),
        dag_folder=str(folder) if folder else None,
        checkpoint_dir=params.read("checkpoint_dir", typed.text),
        recovery=params.read("recovery", read_recovery),
    )
    workspace = _workspace(params, config, folder)
    if form == "entrypoint":
        job.app.roles.append(entrypoint_role(params, workspace or folder))
    elif form == "script":
        job = _script(job, params, cluster, folder)
    elif form == "app":
        job = replace(job, app=read_app(params.app, default_name))
    else:
        job = replace(job, app=_component(params, config, folder, default_name))

    job.app.name = params.read("name", typed.text) or job.app.name
    inherited = _escaped({**config.tracker_env(), **cluster.env})
    env = _escaped(roles.environment("env", params.env))
    for role in job.app.roles:
        role.env = {**inherited, **role.env, **env}
        _set_restarts(role, params)
        if form != "script":
            _fit(role, cluster)
    if cluster.scheduler in NATIVE_SCHEDULERS:
        job = replace(job, app=appdef.with_free_port(job.app))
    fallback.check_gpus(job.app, cluster)
    appdef.check(job)
    if cluster.options.setup:
        appdef.check_exportable(job)

    if workspace := workspace or _roles_workspace(job.app, folder):
        job = replace(job, workspace=snapshot(workspace))
    if form == "entrypoint" and params.has("launcher"):
        from airflow_torchx import launchers

        job = launchers.apply(params.launcher, job, cluster, folder)
    return job


def _form(params: JobParams, config: TorchXConfig) -> str:
    given = [form for form in _FORMS if params.insists_on(form)] or [form for form in _FORMS if params.has(form)]
    if len(given) > 1:
        raise InvalidJob(f"{' and '.join(given)} each say what to run; give one of them")
    # One that is there but empty came from a template or a task that gave nothing.
    empty = [form for form in _FORMS if getattr(params, form) is not None]
    if not given and empty:
        raise InvalidJob(f"{empty[0]}={getattr(params, empty[0])!r} is empty; say what to run")
    if not given and not config.run_default("component"):
        raise InvalidJob("there is nothing to run; give one of entrypoint, component, app and script")
    form = given[0] if given else "component"
    for owner, names in _FORMS.items():
        for name in names:
            if name not in _FORMS[form] and params.insists_on(name):
                place = {"component": "component_args", "app": "the app's roles", "script": "the script"}.get(form)
                raise InvalidJob(f"{name} goes with {owner}, not with {form}; say it in {place or 'args'}")
    return form


def _component(params: JobParams, config: TorchXConfig, folder: Path | None, default_name: str) -> AppDef:
    name = params.read("component", typed.text) or config.run_default("component") or ""
    app = call_component(name, params.component_args, config.component_defaults(name), folder)
    if not isinstance(app, AppDef):
        raise InvalidJob(f"component={name!r} returned {typed.kind_of(app)}; have it return an AppDef")
    return read_app(app, default_name, field=f"{name}(...)")


def _script(job: JobSpec, params: JobParams, cluster: Cluster, folder: Path | None) -> JobSpec:
    if cluster.is_fallback:
        raise fallback.refusal("script is a batch script")
    # It imports two adapters, which parsing a DAG should not pay for.
    from airflow_torchx.spec.script import script_job

    job.app.roles.append(Role(name="worker", image="", resource=roles.resource("resource", None)))
    args = [macros.escape(arg) for arg in roles.arguments("args", params.args)]
    return script_job(params.script, args, job, cluster, folder)


def _workspace(params: JobParams, config: TorchXConfig, folder: Path | None) -> Path | None:
    """An empty ``workspace`` switches off that of ``.torchxconfig``, as it does for ``torchx run``."""
    path = config.run_default("workspace") if params.workspace is None else params.read("workspace", typed.text)
    return on_worker(path, folder) if path else None


def _roles_workspace(app: AppDef, folder: Path | None) -> Path | None:
    """Return the workspace that the roles name, as they can in TorchX's later releases."""
    spaces = [space for role in app.roles if (space := getattr(role, "workspace", None))]
    projects = {pair for space in spaces for pair in getattr(space, "projects", {str(space): ""}).items()}
    if len(projects) > 1 or any(target for _, target in projects):
        raise InvalidJob("the roles' workspaces are not one plain folder; put them in one, and pass it as workspace")
    return on_worker(projects.pop()[0], folder) if projects else None


def _set_restarts(role: Role, params: JobParams) -> None:
    if policy := params.read("restart_policy", roles.policy):
        roles.set_policy(role, policy)
    restarts = params.read("max_restarts", typed.count)
    if restarts is not None:
        role.max_retries = restarts
    elif restart_policy(role) == "HOT_SPARE":
        role.max_retries = role.max_retries or spares(role)
    elif policy and not role.max_retries:
        log.warning("restart_policy=%r restarts nothing of role %r until max_restarts is above 0", policy, role.name)


def _fit(role: Role, cluster: Cluster) -> None:
    missing = {name: size for name, size in cluster.default_resource.items() if getattr(role.resource, name) < 0}
    role.resource = roles.resized(role.resource, missing)
    # The built-in components fill this in by themselves, so leaving it unused is worth no notice.
    if role.image == TORCHX_IMAGE and cluster.scheduler in NATIVE_SCHEDULERS and not cluster.options.container_runtime:
        role.image = ""


def _escaped(env: Mapping[str, str]) -> dict[str, str]:
    return {name: macros.escape(value) for name, value in env.items()}
