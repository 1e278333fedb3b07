"""The parcel: all that a job's driver is told. It waits in Ray's key-value store, which no listing shows."""

from __future__ import annotations

import json
import os
import sys
from typing import TypedDict, cast

from airflow_torchx.runtime import record
from airflow_torchx.runtime.record import JobFolder, Manifest, Plan

#: An amount that ties a bundle to the nodes with a resource, and leaves that resource to others.
A_TOKEN = 0.001


class Reservation(TypedDict):
    """The plan's ``scheduler`` part."""

    #: One for each seat.
    bundles: list[dict[str, float]]
    strategy: str
    avoid: list[str]
    timeout: float
    requirements: list[str]
    #: The supervisors' Python, if not Ray's.
    python: str | None


class DriverConfig(TypedDict):
    version: int
    job_dir: str
    manifest: Manifest
    plan: Plan
    request: str


def fetch_data(address: str) -> bytes:
    """Read a package in a process that has joined the cluster."""
    from ray.experimental.internal_kv import _internal_kv_get

    data = _internal_kv_get(address)
    if not data:
        raise SystemExit("Ray no longer holds the job's plan")
    return cast(bytes, data)


def fetch(address: str) -> DriverConfig:
    """Read the parcel. Its paths become this node's."""
    parcel = cast(DriverConfig, record.decode(fetch_data(address)))
    plan, workspace = parcel["plan"], parcel["plan"]["workspace"]
    parcel["job_dir"] = os.path.expanduser(parcel["job_dir"])
    plan["private_dir"] = os.path.expanduser(plan["private_dir"])
    plan["checkpoint_dir"] = parcel["manifest"]["checkpoint_dir"] = os.path.expanduser(plan["checkpoint_dir"])
    if workspace:
        workspace["copy"] = os.path.expanduser(workspace["copy"])
        # Ray has brought the archive here as if it were a module.
        places = (os.path.join(folder, os.path.basename(workspace["archive"])) for folder in sys.path)
        workspace["archive"] = next(filter(os.path.isfile, places), workspace["archive"])
    return parcel


def discard(address: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(address)


def open_folder(parcel: DriverConfig) -> JobFolder:
    """Make the job's folder on this node."""
    os.makedirs(os.path.dirname(parcel["job_dir"]), exist_ok=True)
    os.makedirs(parcel["job_dir"], mode=0o700, exist_ok=True)
    record.write(manifest_file(parcel["job_dir"]), json.dumps(parcel["manifest"]).encode(), replace=False)
    return JobFolder(parcel["job_dir"])


def manifest_file(job_dir: str) -> str:
    """Return the file that tells ``gc`` whose folder this is, once Ray has forgotten the job."""
    return f"{job_dir}/ray-manifest.json"


def logs_folder() -> str:
    """Return this node's folder for Ray's logs, which the dashboard serves."""
    import ray

    return str(ray._private.worker._global_node.get_logs_dir_path())


def reservation_of(plan: Plan) -> Reservation:
    return cast(Reservation, plan["scheduler"])
