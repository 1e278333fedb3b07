"""The ``local`` scheduler."""

from __future__ import annotations

import os
import shlex
import socket
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

from pydantic import Field
from torchx.specs import AppState

from airflow_torchx.backends.batch import BatchAdapter, Staged
from airflow_torchx.backends.containers import ContainerOptions
from airflow_torchx.backends.outage import retry_during_outage
from airflow_torchx.exceptions import InvalidJob, JobOnAnotherHost
from airflow_torchx.models.verdict import ABANDONED, Observation, SchedulerState
from airflow_torchx.runtime import disk_usage, local, remote_ops


class LocalOptions(ContainerOptions):
    auto_set_cuda_visible_devices: bool = Field(False, description="Give each replica its own share of the GPUs")
    prepend_cwd: bool = Field(False, description="Look for the entrypoint in the job's folder before PATH, not after")


class LocalScheduler(BatchAdapter):
    options_type = LocalOptions
    leader_module = local.__name__

    def pin(self, app_id: str) -> str | None:
        """Make the job's folder now, so that a host which cannot see it is known to have a disk of its own."""
        if self.transport.remote:
            return None
        retry_during_outage(partial(self._open, app_id), self.cluster.options.outage_limit)
        return socket.gethostname()

    def check_host(self, app_id: str, host: str | None) -> None:
        here = socket.gethostname()
        find = partial(self.call, remote_ops.find, self._roots, app_id)
        if host not in (None, here) and not retry_during_outage(find, self.cluster.options.outage_limit):
            raise JobOnAnotherHost(
                f"The job {self.handle(app_id)} is on another host, {host}, whose {self.cluster.job_root} cannot be"
                f' seen from {here}. It may still be running. Put cfg["job_root"] on a disk that the workers and the'
                f" triggerer share, or give the connection a host. If {host} is gone for good, delete the task state"
                " 'torchx' and clear the task"
            )

    def _default_python(self) -> str:
        return super()._default_python() if self.transport.remote else sys.executable

    def _script(self, staged: Staged) -> str:
        options = cast(LocalOptions, self.cluster.options)
        staged.plan["prepend_cwd"] = options.prepend_cwd
        staged.plan["scheduler"] = {"share_gpus": options.auto_set_cuda_visible_devices}
        return shlex.join(staged.leader)

    def _send(self, staged: Staged, script: str) -> str:
        # Airflow is often started by its path, and `python` should still mean something.
        more_path = None if self.transport.remote else os.path.dirname(sys.executable)
        pid = self.call(local.detach, staged.leader, more_path)
        if not pid.isdecimal():
            raise InvalidJob(f'cfg["python"]={staged.leader[0]!r} did not start the job ({pid}); name a Python 3.8+')
        return pid

    def _words(self, app_ids: Sequence[str]) -> Mapping[str, Sequence[SchedulerState]]:
        running = self.call(local.running, self._roots, list(app_ids), ABANDONED)
        return {app_id: [SchedulerState(pid, AppState.RUNNING)] for app_id, pid in running.items()}

    def observe(self, app_ids: Sequence[str]) -> dict[str, Observation]:
        observations = super().observe(app_ids)
        for seen in observations.values():
            # `on_node.running` has made sure that nothing runs, and the record was read after that.
            seen.certain = bool(seen.scheduler_id)
        return observations

    def _cannot_run_again(self, seen: Observation) -> bool:
        """Nothing requeues a job of ours, but the folder may be that of another scheduler's job."""
        return bool(seen.manifest and seen.manifest["scheduler"] == self.cluster.scheduler)

    def killed(self, folders: Mapping[str, str]) -> set[str]:
        """There is no queue to ask, and a leader that runs on another host keeps touching its record."""
        usages = self.call(disk_usage.measure, list(folders.values()))
        return {app_id for app_id, usage in zip(folders, usages, strict=True) if usage["idle"] > ABANDONED}

    def _kill(self, app_id: str) -> None:
        """The leader sees the withdrawn key within a second, also from another host that shares the disk."""
