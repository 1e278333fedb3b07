"""Turns a job into its plan, which the leader runs, and its manifest, which describes it to readers."""

import json
import posixpath
import re
import secrets
import time
from collections.abc import Mapping
from datetime import timedelta

from torchx.specs import Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.handle import Handle, app_id_of
from airflow_torchx.models.job_spec import JobSpec, restart_policy, running_replicas
from airflow_torchx.models.options import Options
from airflow_torchx.models.requirements import uv_digest
from airflow_torchx.models.staging import basename
from airflow_torchx.runtime import event_files, macros, record
from airflow_torchx.runtime.job_root import JobRoot, TaskFolder
from airflow_torchx.runtime.plan import Plan, RequirementsPlan, RolePlan, SweepPlan, WorkspacePlan
from airflow_torchx.runtime.record import ArrayManifest, Manifest, ReplicaRecord
from airflow_torchx.runtime.text import MASK, Redactor, storable
from airflow_torchx.runtime.venvs.indexes import without_credentials
from airflow_torchx.transport.runtime_zip import runtime

_OUR_FILES = re.compile(r"torchx_|sitecustomize\.py$")
#: A setup that reads one of these must not run outside a job, where `rm -r $SLURM_TMPDIR/*` would mean `rm -r /*`.
_JOB_VARIABLE = re.compile(r"\$\{?(SLURMD?|LSB|TORCHX)_")


def make_plan(job: JobSpec, key: str, handle: str, root: JobRoot, options: Options) -> Plan:
    task = root.task(app_id_of(job.lineage or key))
    recovery, snapshot = job.recovery, job.workspace
    time_limit = options.time.total_seconds() if options.time else None
    saves = recovery if recovery and recovery.time_limit else None
    lead = _seconds(saves.checkpoint_lead) if saves else None
    if lead and time_limit and lead >= time_limit:
        raise InvalidJob(f'Recovery.checkpoint_lead={lead:g} s leaves no time to train; keep it under cfg["time"]')
    workspace = None
    if snapshot:
        workspace = WorkspacePlan(archive=root.workspace(snapshot.digest), copy=task.workspace(snapshot.digest))
    workdir = job.workdir and _anchored(job.workdir, workspace["copy"] if workspace else "~")
    # Checkpoints never go inside the copy of the workspace, which a clear or an edit replaces.
    beside = job.workdir if job.workdir and not _is_relative(job.workdir) else "~"
    return Plan(
        version=record.VERSION,
        app_id=app_id_of(key),
        handle=handle,
        token=secrets.token_hex(16),
        leader_port=options.leader_port,
        roles=[_role_plan(role, helper=role.name in job.helper_roles) for role in job.app.roles],
        each=SweepPlan(items="\n".join(job.each.items), allow_failures=job.each.allow_failures) if job.each else None,
        secret_env=dict(job.secret_env),
        secrets=job.all_secrets,
        setup=options.setup,
        node_check=options.node_check,
        files=dict(job.files),
        workdir=workdir,
        workspace=workspace,
        requirements=_requirements_plan(job, root, options),
        dag_folder=job.dag_folder,
        private_dir=task.work,
        checkpoint_dir=_anchored(job.checkpoint_dir, beside) if job.checkpoint_dir else task.checkpoints,
        metrics_dir=job.metrics_dir,
        inputs={name: root.input(each.digest).content(each.basename) for name, each in job.inputs.items()},
        outputs=_outputs(job, task),
        prepend_cwd=False,
        relay=False,
        grace=options.grace_period,
        time_limit=time_limit,
        checkpoint_signal=saves.checkpoint_signal if saves else None,
        checkpoint_lead=lead,
        stall_timeout=_seconds(recovery.stall_timeout) if recovery else None,
        idle_gpu_timeout=_seconds(recovery.idle_gpu_timeout) if recovery else None,
        failure_rules=list(job.failure_rules),
        scheduler={},
    )


def make_manifest(job: JobSpec, plan: Plan, root: JobRoot) -> Manifest:
    workspace = [plan["workspace"]["archive"]] if plan["workspace"] else []
    code = [root.runtime(runtime().digest), root.bytecode(runtime().digest)]
    counts = {role["name"]: role["replicas"] for role in plan["roles"]}
    manifest = new_manifest(plan["app_id"], Handle.parse(plan["handle"]).scheduler, job.app.name, job.labels, counts)
    manifest["checkpoint_dir"], manifest["metrics_dirs"] = plan["checkpoint_dir"], event_files.folders_of(plan)
    if job.each:
        manifest["items"] = len(job.each.items)
    if array := job.array:
        resumes = bool(job.recovery and job.recovery.time_limit)
        manifest["items"] = len(array.indices)
        manifest["array"] = ArrayManifest(
            indices=list(array.indices), allow_failures=array.allow_failures, resumes_at_time_limit=resumes
        )
    manifest["uses"] = [*code, posixpath.dirname(plan["private_dir"]), *workspace]
    if requirements := plan["requirements"]:
        manifest["uses"] += [requirements["folder"], requirements["cache"], requirements["uv"]]
    manifest["uses"] += [root.input(each.digest).path for each in job.inputs.values()]
    manifest["starts_in"], manifest["outputs"] = _starting_folders(plan), plan["outputs"]
    return manifest


def new_manifest(
    app_id: str, scheduler: str, name: str, labels: Mapping[str, str], counts: Mapping[str, int]
) -> Manifest:
    return Manifest(
        version=record.VERSION,
        app_id=app_id,
        scheduler=scheduler,
        name=name,
        created=time.time(),
        labels=dict(labels),
        replicas=pending_replicas(counts),
        checkpoint_dir=None,
        starts_in=[],
        outputs={},
        uses=[],
        items=None,
        array=None,
        metrics_dirs={},
    )


def pending_replicas(counts: Mapping[str, int]) -> list[ReplicaRecord]:
    """Return a manifest's replicas, given how many each role has."""
    return [
        ReplicaRecord(role=role, replica=number, host=None, state="PENDING", exit_code=None)
        for role, count in counts.items()
        for number in range(count)
    ]


def show(request: str, plan: Plan) -> str:
    """Return what the scheduler is sent and its plan, for people to read. Every variable's value is masked."""
    hidden = ("version", "token", "secrets")
    shown = {key: value for key, value in plan.items() if value and key not in hidden}
    shown["roles"] = [{**role, "env": dict.fromkeys(role["env"], MASK)} for role in plan["roles"]]
    shown["files"] = {name: "..." if _OUR_FILES.match(name) else text for name, text in plan["files"].items()}
    if requirements := plan["requirements"]:
        texts = requirements["files"].items()
        files = {name: "..." if name.endswith(".lock") else without_credentials(text) for name, text in texts}
        shown["requirements"] = {**requirements, "files": files}
    if each := plan["each"]:
        shown["each"] = {**each, "items": each["items"].count("\n") + 1}
    shown["secret_env"] = dict.fromkeys(plan["secret_env"], MASK)
    text = f"{request.rstrip()}\n\n# The plan that the job reads\n{json.dumps(shown, indent=2, ensure_ascii=False)}\n"
    # In a command, a secret has its dollars doubled. Here, JSON leaves its other letters as they are.
    spellings = [form for secret in plan["secrets"] for form in (secret, macros.escape(secret))]
    redactor = Redactor([*spellings, *(json.dumps(form, ensure_ascii=False)[1:-1] for form in spellings)])
    return storable(redactor.text(text))


def _outputs(job: JobSpec, task: TaskFolder) -> dict[str, str]:
    """Return where the program is to write each output whose path it does not choose."""
    addresses = {name: output.address for name, output in job.outputs.items() if not output.path}
    return {name: task.output(name, "" if to.endswith("/") else basename(to)) for name, to in addresses.items()}


def _starting_folders(plan: Plan) -> list[str]:
    if chosen := plan["workdir"] or (plan["workspace"] and plan["workspace"]["copy"]):
        return [chosen]
    return [plan["private_dir"], *filter(None, [plan["dag_folder"]])]  # The first is only made if it is used.


def _is_relative(path: str) -> bool:
    return not path.startswith(("/", "~"))


def _anchored(path: str, start: str) -> str:
    """Join a relative path to ``start``, as the leader, a supervisor and the program have different current folders."""
    return posixpath.join(start, path) if _is_relative(path) else path


def _role_plan(role: Role, *, helper: bool) -> RolePlan:
    replicas = running_replicas(role)
    return RolePlan(
        name=role.name,
        command=[role.entrypoint, *role.args],
        env=dict(role.env),
        seats=role.num_replicas,
        replicas=replicas,
        quorum=role.min_replicas or replicas,
        cpus=max(role.resource.cpu, 0),
        gpus=max(role.resource.gpu, 0),
        memory_mb=max(role.resource.memMB, 0),
        policy=restart_policy(role),
        max_restarts=role.max_retries,
        helper=helper,
        container=None,
    )


def _requirements_plan(job: JobSpec, root: JobRoot, options: Options) -> RequirementsPlan | None:
    if not (requirements := job.requirements):
        return None
    needs_job = bool(_JOB_VARIABLE.search(options.setup or ""))
    return RequirementsPlan(
        file=requirements.file,
        files=dict(requirements.files),
        workspace=root.workspace(job.workspace.digest) if job.workspace and requirements.uses_workspace else None,
        folder=root.environments(requirements.digest),
        cache=root.package_cache,
        uv=root.uv(uv_digest()),
        runtime=root.runtime(runtime().digest),
        python=requirements.python,
        leader_python=options.python or "python3",
        in_job=needs_job if options.build_in_job is None else options.build_in_job,
        on_ray=False,
    )


def _seconds(duration: float | timedelta | None) -> float | None:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration
