"""A driver's configuration. It holds secrets, so it travels through Ray's key-value store, which no listing shows."""

from __future__ import annotations

import json
import os
import sys
from typing import TypedDict, cast

from airflow_torchx.runtime import atomic_files, record
from airflow_torchx.runtime.plan import Plan
from airflow_torchx.runtime.record import JobFolder, Manifest


class Reservation(TypedDict):
    """The plan's ``scheduler`` part."""

    #: One for each slot.
    bundles: list[dict[str, float]]
    strategy: str
    avoid: list[str]
    quarantined: list[str]
    timeout: float
    #: The supervisors' Python, if not Ray's.
    python: str | None


class DriverConfig(TypedDict):
    version: int
    job_dir: str
    manifest: Manifest
    plan: Plan
    request: str


def fetch_package(uri: str) -> bytes:
    """Read a package in a process that has joined the cluster."""
    from ray.experimental.internal_kv import _internal_kv_get

    data = _internal_kv_get(uri)
    if not data:
        raise SystemExit("Ray no longer holds the job's plan")
    return cast(bytes, data)


def fetch_config(uri: str) -> DriverConfig:
    """Read the configuration, and resolve its paths for this node."""
    config = cast(DriverConfig, record.decode(fetch_package(uri)))
    plan, workspace = config["plan"], config["plan"]["workspace"]
    config["job_dir"] = os.path.expanduser(config["job_dir"])
    plan["private_dir"] = os.path.expanduser(plan["private_dir"])
    plan["checkpoint_dir"] = config["manifest"]["checkpoint_dir"] = os.path.expanduser(plan["checkpoint_dir"])
    plan["inputs"] = {name: _brought_by_ray(path) for name, path in plan["inputs"].items()}
    if workspace:
        workspace["copy"] = os.path.expanduser(workspace["copy"])
        workspace["archive"] = _brought_by_ray(workspace["archive"])
    if requirements := plan["requirements"]:
        requirements["folder"] = os.path.expanduser(requirements["folder"])
        requirements["cache"] = os.path.expanduser(requirements["cache"])
        requirements["uv"], requirements["runtime"] = _brought_by_ray(requirements["uv"]), runtime_folder()
        requirements["workspace"] = requirements["workspace"] and _brought_by_ray(requirements["workspace"])
        requirements["leader_python"] = plan["scheduler"]["python"] or sys.executable
    return config


def _brought_by_ray(path: str) -> str:
    """Return where a file of the store is on this node. Ray has brought it here as if it were a module."""
    in_store = path.rpartition("/store/")[2]
    candidates = (os.path.join(folder, in_store) for folder in sys.path)
    return next(filter(os.path.exists, candidates), path)


def runtime_folder() -> str:
    """Return the folder into which Ray has unpacked the runtime."""
    return os.path.abspath(__file__).rsplit(os.sep, __name__.count(".") + 1)[0]


def delete_package(uri: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(uri)


def open_folder(config: DriverConfig) -> JobFolder:
    """Make the job's folder on this node."""
    os.makedirs(os.path.dirname(config["job_dir"]), exist_ok=True)
    os.makedirs(config["job_dir"], mode=0o700, exist_ok=True)
    atomic_files.write(manifest_file(config["job_dir"]), json.dumps(config["manifest"]).encode(), replace=False)
    return JobFolder(config["job_dir"])


def manifest_file(job_dir: str) -> str:
    """Return the file that tells ``gc`` whose folder this is, once Ray has forgotten the job."""
    return f"{job_dir}/ray-manifest.json"


def logs_folder() -> str:
    """Return this node's folder for Ray's logs, which the dashboard serves."""
    import ray

    return os.path.realpath(str(ray._private.worker._global_node.get_logs_dir_path()))
