"""Builds what is sent to Ray for a job: a submission, which Ray lists, and packages, which it does not."""

import io
import json
import posixpath
import shlex
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast
from uuid import uuid4

from torchx.specs import Role

from airflow_torchx.backends.planning import make_manifest, make_plan, pending_replicas, show
from airflow_torchx.backends.ray.dashboard import package_uri
from airflow_torchx.backends.ray.inputs import input_packages
from airflow_torchx.backends.ray.options import RayOptions
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import appdef
from airflow_torchx.models.job_spec import JobSpec, running_replicas
from airflow_torchx.models.read_requirements import with_requirements
from airflow_torchx.models.requirements import uv_digest, uv_program
from airflow_torchx.runtime import record
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.runtime.plan import Plan
from airflow_torchx.runtime.ray.driver_config import DriverConfig, Reservation
from airflow_torchx.runtime.record import Manifest
from airflow_torchx.transport.runtime_zip import runtime

#: Keys of a submission's metadata. Jobs outlive upgrades, so these must not change.
MANIFEST, DRIVER_CONFIG, GRACE, WITHDRAWN = "torchx.manifest", "torchx.parcel", "torchx.grace", "torchx.withdrawn"

_DRIVER = "airflow_torchx.runtime.ray.driver"
#: Seconds that the driver has, beyond the replicas' grace period, between Ray's SIGTERM and its SIGKILL.
_SHUTDOWN_SECONDS = 60
#: An amount that ties a bundle to the nodes with a resource, and leaves that resource to others.
_TINY_AMOUNT = 0.001


class Request(NamedTuple):
    submission: dict[str, Any]
    driver_config: DriverConfig
    #: The packages that jobs share, by URI, each with a function that builds it.
    packages: dict[str, Callable[[], bytes]]


def make_request(job: JobSpec, key: str, handle: str, job_root: str, options: RayOptions) -> Request:
    if job.directives is not None:
        raise InvalidJob("script is for sbatch and bsub scripts; on Ray, name the program as entrypoint")
    if options.container_runtime and any(role.image for role in job.app.roles):
        raise InvalidJob("a container cannot be started on Ray; run Ray in that image, or use requirements")
    if any(role.mounts for role in job.app.roles):
        raise InvalidJob("mounts cannot be honoured on Ray; mount the storage on Ray's nodes, and use its path")
    if options.requirements and not job.requirements:
        folder = Path(job.dag_folder) if job.dag_folder else None
        job = with_requirements(job, options.requirements, folder, 'cfg["requirements"]')
        appdef.check_exportable(job)
    root = JobRoot(home_relative(job_root))
    plan = make_plan(job, key, handle, root, options)
    plan["relay"], plan["scheduler"] = True, dict(reservation(job, options))
    manifest = make_manifest(job, plan, root)
    packages: dict[str, Callable[[], bytes]] = {package_uri(runtime().digest): lambda: runtime().data}
    if snapshot := job.workspace:
        # Zipped as it is, a workspace would lose its links and execute permissions.
        name = posixpath.basename(root.workspace(snapshot.digest))
        packages[package_uri(snapshot.digest)] = lambda: _zipped(name, snapshot.archive())
    if requirements := plan["requirements"]:
        requirements["on_ray"] = True
        packages[package_uri(uv_digest())] = lambda: _zipped(f"{uv_digest()}.uv", uv_program(), zipfile.ZIP_DEFLATED)
    packages |= input_packages(job)
    config_uri = package_uri(f"plan_{uuid4().hex}")
    submission: dict[str, Any] = {
        "submission_id": plan["app_id"],
        "entrypoint": driver_command(options.ray_python, _DRIVER, config_uri),
        "runtime_env": {
            "py_modules": list(packages),
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(int(plan["grace"]) + _SHUTDOWN_SECONDS)},
        },
    }
    text = show(f"POST /api/jobs/\n{json.dumps(submission, indent=2)}", plan)
    submission["metadata"] = {MANIFEST: _compact(manifest, plan), DRIVER_CONFIG: config_uri, GRACE: str(plan["grace"])}
    driver_config = DriverConfig(
        version=record.VERSION, job_dir=root.job(plan["app_id"]), manifest=manifest, plan=plan, request=text
    )
    return Request(submission, driver_config, packages)


def home_relative(job_root: str) -> str:
    """Return the job root, with a relative path taken from the home folder and not from the working directory."""
    return posixpath.normpath(job_root if job_root.startswith("~") else posixpath.join("~", job_root))


def driver_command(python: str, module: str, config_uri: str) -> str:
    # Python would take a module in the folder where Ray was started over ours.
    return f"cd / && exec {shlex.quote(python)} -m {module} {config_uri}"


def tombstone(app_id: str, why: str) -> dict[str, Any]:
    """Return a submission that runs nothing and takes the id, so that Ray refuses the real one if it lands later."""
    return {"submission_id": app_id, "entrypoint": "true", "metadata": {WITHDRAWN: why}}


def manifest_in(metadata: Mapping[str, str]) -> Manifest:
    manifest = record.decode(metadata[MANIFEST])
    manifest["replicas"] = pending_replicas(manifest["replicas"])
    return cast(Manifest, manifest)


def _compact(manifest: Manifest, plan: Plan) -> str:
    """Return the manifest as JSON with the replicas only counted, because every poll lists every job's metadata."""
    counts = {each["role"]: each["replica"] + 1 for each in manifest["replicas"]}
    uses = [posixpath.dirname(plan["private_dir"])]  # Ray keeps the runtime, uv and the workspace's archive itself.
    if requirements := plan["requirements"]:
        uses += [requirements["folder"], requirements["cache"]]
    return json.dumps({**manifest, "replicas": counts, "uses": uses, "metrics_dirs": {}}, separators=(",", ":"))


def reservation(job: JobSpec, options: RayOptions) -> Reservation:
    roles = job.app.roles
    # A spare is of no use on the same node as the replica that it replaces.
    has_spares = any(running_replicas(role) < role.num_replicas for role in roles)
    return Reservation(
        bundles=[_bundle(role, options) for role in roles for _ in range(role.num_replicas)],
        strategy="STRICT_SPREAD" if options.exclusive else "SPREAD" if has_spares else "PACK",
        avoid=list(job.avoid_hosts),
        quarantined=list(job.quarantined_hosts),
        timeout=options.placement_timeout,
        python=options.python,
    )


def _bundle(role: Role, options: RayOptions) -> dict[str, float]:
    size = role.resource
    bundle: dict[str, float] = {**options.resources, **size.devices}
    # Ray refuses an empty bundle, and has no default size.
    bundle.update(CPU=1 if size.cpu < 0 else size.cpu or _TINY_AMOUNT, GPU=size.gpu, memory=size.memMB * 2**20)
    if options.gpu_type and size.gpu > 0:
        bundle[f"accelerator_type:{options.gpu_type}"] = _TINY_AMOUNT
    return {name: amount for name, amount in bundle.items() if amount > 0}


def _zipped(name: str, data: bytes, compression: int = zipfile.ZIP_STORED) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), data, compression, compresslevel=1)
    return buffer.getvalue()
