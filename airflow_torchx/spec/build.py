"""Builds the ``JobSpec`` from a task's params."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchx.specs import AppDef, Role
from torchx.version import TORCHX_IMAGE

from airflow_torchx import launchers
from airflow_torchx.backends import NATIVE_SCHEDULERS
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.shell import DIRECTIVE
from airflow_torchx.models import appdef, limits
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec, restart_policy, spares
from airflow_torchx.models.paths import on_worker
from airflow_torchx.models.read_requirements import with_requirements
from airflow_torchx.models.recovery import read_recovery
from airflow_torchx.models.workspace import snapshot
from airflow_torchx.runtime.macros import escape
from airflow_torchx.spec import implicit_local, roles
from airflow_torchx.spec.components import call_component
from airflow_torchx.spec.each import fit_to_items, with_items
from airflow_torchx.spec.helper_roles import check_helper_roles
from airflow_torchx.spec.params import JobParams
from airflow_torchx.spec.read_appdef import read_app
from airflow_torchx.spec.staging import with_inputs_and_outputs
from airflow_torchx.spec.torchxconfig import TorchXConfig
from airflow_torchx.staging.locations import OpenAddress, open_with_fsspec

log = logging.getLogger(__name__)


def build_spec(
    params: JobParams,
    cluster: Cluster,
    *,
    folder: Path | None,
    default_name: str,
    open_address: OpenAddress = open_with_fsspec,
) -> JobSpec:
    """Validate the params and return the job that they describe, or raise ``InvalidJob``.

    :param folder: The DAG file's folder, where relative paths start.
    :param default_name: The job's name if neither the params nor the app give one.
    :param open_address: Opens the address of an input.
    """
    config = TorchXConfig.find(folder)
    # An empty workspace switches off that of .torchxconfig, as it does for `torchx run`.
    default_workspace = config.run_default("workspace") if params.workspace is None else None
    params = params.validated(config.run_default("component"))
    workspace = on_worker(path, folder) if (path := params.workspace or default_workspace) else None
    spec = JobSpec(
        app=AppDef(default_name),
        secret_env=params.secret_env or {},
        workdir=params.workdir,
        dag_folder=str(folder) if folder else None,
        checkpoint_dir=params.checkpoint_dir,
        metrics_dir=params.metrics_dir,
        helper_roles=params.helper_roles or (),
        recovery=read_recovery(params.recovery),
        failure_rules=(*(params.failure_rules or ()), *cluster.failure_rules),
    )
    if params.entrypoint:
        spec.app.roles.append(entrypoint_role(params, workspace or folder))
    elif params.component:
        defaults = config.component_defaults(params.component)
        app = call_component(params.component, params.component_args, defaults, folder)
        spec = replace(spec, app=read_app(app, default_name, field=f"{params.component}(...)"))
    elif params.has("script"):
        # It imports two backends, which parsing a DAG should not pay for.
        from airflow_torchx.spec.script import with_script

        spec = with_script(spec, params, cluster, folder)
    else:
        spec = replace(spec, app=read_app(params.app, default_name))

    spec.app.name = params.name or spec.app.name
    default_env = {name: escape(value) for name, value in {**config.tracker_env(), **cluster.env}.items()}
    task_env = {name: escape(value) for name, value in (params.env or {}).items()}
    for role in spec.app.roles:
        role.env = {**default_env, **role.env, **task_env}
        _set_restarts(role, params)
        if spec.directives is None:
            _apply_cluster_defaults(role, cluster)
    if cluster.scheduler in NATIVE_SCHEDULERS:
        spec = replace(spec, app=appdef.with_free_port(spec.app))
    implicit_local.check_gpus(spec.app, cluster)
    appdef.check(spec)
    spec = with_items(spec, params, cluster.scheduler)
    check_helper_roles(spec.app, spec.helper_roles)

    if workspace := workspace or _roles_workspace(spec.app, folder):
        spec = replace(spec, workspace=snapshot(workspace))
    if params.has("requirements"):
        spec = with_requirements(spec, params.requirements, folder)
    if cluster.options.setup or spec.requirements:
        appdef.check_exportable(spec)
    if params.has("launcher"):
        spec = launchers.apply(params.launcher, spec, cluster, folder)
    return with_inputs_and_outputs(fit_to_items(spec), params, cluster, folder, open_address)


def entrypoint_role(params: JobParams, source: Path | None) -> Role:
    """Return the role ``worker`` for validated params. ``source`` is the worker's folder that holds the job's code."""
    program, args = params.entrypoint or "", params.args or []
    if not os.path.isfile(on_worker(program, source)):
        _check_is_program(program)
    for word in args[:2] if Path(program).name in ("bash", "sh", "zsh") else [program]:
        _warn_of_directives(word, source)
    sizes = {name: getattr(params, name) for name in roles.SIZES if params.has(name)}
    return Role(
        name="worker",
        image=params.image or "",
        entrypoint=escape(program),
        args=[escape(arg) for arg in args],
        num_replicas=params.num_replicas or 1,
        min_replicas=params.min_replicas,
        resource=replace(params.resource or roles.unset_resource(), **sizes),
        mounts=params.mounts or [],
    )


def _check_is_program(program: str) -> None:
    if DIRECTIVE.search(program):
        raise InvalidJob("entrypoint holds a batch script; save it in a file, and pass that as script")
    if re.match(r"[^/\s]+\s|.*\s-", program):  # A folder on the cluster may well have a space in its name.
        raise InvalidJob(
            f"entrypoint={program.split()[0] + ' ...'!r} is a command line, and no shell reads it; give the program "
            'alone and the rest as args, or write entrypoint="bash", args=["-c", ...]'
        )


def _warn_of_directives(word: str, source: Path | None) -> None:
    """Warn if a word of the command, or the worker's file of that name, has ``#SBATCH`` or ``#BSUB`` lines."""
    text = word
    with suppress(OSError, ValueError):
        if (file := on_worker(word, source)).is_file():
            with file.open(errors="replace") as script:
                text = script.read(64 * limits.KIB)
    if found := DIRECTIVE.search(text):
        log.warning("The entrypoint's %s lines have no effect; pass it as script= to have them honoured", found[1])


def _roles_workspace(app: AppDef, folder: Path | None) -> Path | None:
    """Return the workspace that the roles name, as they can in TorchX's later releases."""
    spaces = [space for role in app.roles if (space := getattr(role, "workspace", None))]
    projects = {pair for space in spaces for pair in getattr(space, "projects", {str(space): ""}).items()}
    if len(projects) > 1 or any(target for _, target in projects):
        raise InvalidJob("the roles' workspaces are not one plain folder; put them in one, and pass it as workspace")
    return on_worker(projects.pop()[0], folder) if projects else None


def _set_restarts(role: Role, params: JobParams) -> None:
    if policy := params.restart_policy:
        roles.set_policy(role, policy)
    if params.max_restarts is not None:
        role.max_retries = params.max_restarts
    elif restart_policy(role) == "HOT_SPARE":
        role.max_retries = role.max_retries or spares(role)
    elif policy and not role.max_retries:
        log.warning("restart_policy=%r restarts nothing of role %r until max_restarts is above 0", policy, role.name)


def _apply_cluster_defaults(role: Role, cluster: Cluster) -> None:
    defaults = cluster.default_resource
    missing: dict[str, Any] = {name: defaults[name] for name in defaults if getattr(role.resource, name) < 0}
    role.resource = replace(role.resource, **missing)
    # The built-in components fill this in by themselves, so leaving it unused is worth no notice.
    if role.image == TORCHX_IMAGE and cluster.scheduler in NATIVE_SCHEDULERS and not cluster.options.container_runtime:
        role.image = ""
