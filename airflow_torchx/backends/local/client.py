"""The client of the ``local`` scheduler."""

import os
import shlex
import socket
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

from pydantic import Field
from torchx.specs import AppState

from airflow_torchx.backends.batch import BatchClient, Listing, PlannedJob
from airflow_torchx.backends.containers import ContainerOptions
from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.exceptions import InvalidJob, JobOnAnotherHost
from airflow_torchx.models.handle import handle_of
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.validation import Boolean
from airflow_torchx.models.verdict import ABANDONED, Observation, SchedulerState
from airflow_torchx.runtime import disk_usage, local_scheduler, remote_ops


class LocalOptions(ContainerOptions):
    auto_set_cuda_visible_devices: Boolean = Field(False, description="Give each replica its own share of the GPUs")
    prepend_cwd: Boolean = Field(False, description="Look for the entrypoint in the job's folder before PATH")


class LocalClient(BatchClient):
    options_type = LocalOptions
    leader_module = local_scheduler.__name__

    def list_jobs(self, app_ids: Sequence[str]) -> Listing:
        running = self.host.call(local_scheduler.running, self.store.roots, list(app_ids), ABANDONED)
        return {app_id: [SchedulerState(pid, AppState.RUNNING)] for app_id, pid in running.items()}

    def add_states(self, observations: Mapping[str, Observation], listed: Listing) -> None:
        super().add_states(observations, listed)
        for job in observations.values():
            # `local_scheduler.running` has made sure that an unlisted job is dead, and the record was read after that.
            job.certain = bool(job.scheduler_id)

    def cancel(self, app_id: str) -> None:
        """Do nothing: the leader sees the ``withdrawn`` marker within a second, also if another host wrote it."""

    def has_memory_for(self, job: JobSpec) -> bool:
        asked = sum(max(role.resource.memMB, 0) * role.num_replicas for role in job.app.roles)
        return asked <= self.host.call(local_scheduler.memory_mb)

    def cannot_run_again(self, ended: Observation) -> bool:
        # A local job is never requeued, but the folder may be that of another scheduler's job.
        return bool(ended.manifest and ended.manifest["scheduler"] == self.cluster.scheduler)

    def killed(self, jobs: Mapping[str, Observation]) -> set[str]:
        # There is no queue to ask, but a leader that runs on another host keeps touching its record.
        folders = {app_id: job.job_dir for app_id, job in jobs.items() if job.job_dir}
        usages = self.host.call(disk_usage.measure, list(folders.values()))
        return {app_id for app_id, usage in zip(folders, usages, strict=True) if usage["idle"] > ABANDONED}

    def local_host_for(self, app_id: str) -> str | None:
        if self.host.transport.remote:
            return None
        # With the folder made now, a host that cannot see it is known to have a disk of its own.
        retry_during_outage(partial(self.store.open_folder, app_id), self.cluster.options.outage_limit)
        return socket.gethostname()

    def check_host(self, app_id: str, host: str | None) -> None:
        here, cluster = socket.gethostname(), self.cluster
        find = partial(self.host.call, remote_ops.find, self.store.roots, app_id)
        if host not in (None, here) and not retry_during_outage(find, cluster.options.outage_limit):
            raise JobOnAnotherHost(
                f"The job {handle_of(cluster.scheduler, app_id)} is on another host, {host}, whose {cluster.job_root}"
                f' cannot be seen from {here}. It may still be running. Put cfg["job_root"] on a disk that the workers'
                f" and the triggerer share, or give the connection a host. If {host} is gone for good, delete the task"
                " state 'torchx' and clear the task"
            )

    def _default_python(self) -> str:
        return super()._default_python() if self.host.transport.remote else sys.executable

    def _script(self, planned: PlannedJob) -> str:
        options = cast(LocalOptions, self.cluster.options)
        planned.plan["prepend_cwd"] = options.prepend_cwd
        planned.plan["scheduler"] = {"share_gpus": options.auto_set_cuda_visible_devices}
        return shlex.join(planned.leader)

    def _send(self, planned: PlannedJob, script: str) -> str:
        # Airflow is often started by its full path, and the job should still find a `python`.
        more_path = None if self.host.transport.remote else os.path.dirname(sys.executable)
        pid = self.host.call(local_scheduler.detach, planned.leader, more_path)
        if not pid.isdecimal():
            raise InvalidJob(f'cfg["python"]={planned.leader[0]!r} did not start the job ({pid}); name a Python 3.8+')
        return pid
