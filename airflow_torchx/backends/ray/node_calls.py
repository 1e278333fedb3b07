"""Running a function of the runtime on Ray's nodes. Ray's API has no such call, so each is a short job."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import uuid4

from airflow_torchx.backends.ray.dashboard import Dashboard, package_uri
from airflow_torchx.backends.ray.request import driver_command
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.runtime.ray import node_driver
from airflow_torchx.runtime.ray.node_driver import JOB_PREFIX, RESULT_PREFIX
from airflow_torchx.runtime.text import last_line
from airflow_torchx.transport.runtime_zip import runtime

#: Seconds for the nodes to go through their disks.
_TIMEOUT = 3600


class NodeCalls(NamedTuple):
    dashboard: Dashboard
    ray_python: str

    def run(self, function: Callable[..., object], arguments: Mapping[str, list[Any]]) -> dict[str, Any]:
        """Run a function on the nodes that have arguments, or with ``"*"`` on all. Return the results by node id."""
        dashboard, job_id = self.dashboard, self.start(function, arguments)
        deadline = time.monotonic() + _TIMEOUT
        while (job := dashboard.jobs([job_id]).get(job_id)) and not job.ended:
            if time.monotonic() > deadline:
                dashboard.stop(job_id)
                raise ClusterUnreachable(f"Ray's nodes did not go through their disks in {_TIMEOUT} s")
            time.sleep(0.5)
        log = dashboard.file(job.node, f"job-driver-{job_id}.log") if job and job.node else None
        with suppress(ValueError):
            return dict(json.loads((log or b"").partition(RESULT_PREFIX.encode())[2].partition(b"\n")[0]))
        why = last_line(job.message) if job else "Ray has forgotten it"
        raise ClusterUnreachable(f"the job that visits Ray's nodes failed: {why}")

    def start(self, function: Callable[..., object], arguments: Mapping[str, list[Any]]) -> str:
        """Submit the job for ``run``, and return its id."""
        dashboard, job_id, what = self.dashboard, f"{JOB_PREFIX}{uuid4().hex}", "the job that visits Ray's nodes"
        code, call_uri = package_uri(runtime().digest), package_uri(job_id)
        if not dashboard.pin_package(code):
            dashboard.upload(code, runtime().data, what)
        dashboard.upload(call_uri, json.dumps([function.__module__, function.__name__, arguments]).encode(), what)
        command = driver_command(self.ray_python, node_driver.__name__, call_uri)
        dashboard.submit({"submission_id": job_id, "entrypoint": command, "runtime_env": {"py_modules": [code]}})
        return job_id

    def forget_old(self) -> None:
        """Delete such jobs from Ray's list. Only old ones: Ray brings back one that is deleted just as it ends."""
        for job in self.dashboard.jobs().values():
            if job.id.startswith(JOB_PREFIX) and job.ended_at and time.time() - job.ended_at > _TIMEOUT:
                self.dashboard.delete(job.id)
