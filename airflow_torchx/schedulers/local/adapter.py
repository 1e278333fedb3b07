"""The ``local`` scheduler."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import cast

from pydantic import Field
from torchx.specs import AppState

from airflow_torchx.core.verdict import ABANDONED, Observation, Word
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.node import sweep
from airflow_torchx.schedulers.batch import BatchAdapter, Staged
from airflow_torchx.schedulers.containers import ContainerOptions
from airflow_torchx.schedulers.local import on_node


class LocalOptions(ContainerOptions):
    auto_set_cuda_visible_devices: bool = Field(False, description="Give each replica its own share of the GPUs")
    prepend_cwd: bool = Field(False, description="Look for the entrypoint in the job's folder before PATH, not after")


class LocalScheduler(BatchAdapter):
    options_type = LocalOptions
    on_node = on_node.__name__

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
        pid = self.call(on_node.detach, staged.leader, more_path)
        if not pid.isdecimal():
            raise InvalidJob(f'cfg["python"]={staged.leader[0]!r} did not start the job ({pid}); name a Python 3.8+')
        return pid

    def _words(self, app_ids: Sequence[str]) -> Mapping[str, Sequence[Word]]:
        running = self.call(on_node.running, self._roots, list(app_ids))
        return {app_id: [Word(pid, AppState.RUNNING)] for app_id, pid in running.items()}

    def observe(self, app_ids: Sequence[str]) -> dict[str, Observation]:
        observations = super().observe(app_ids)
        for seen in observations.values():
            # A free lock is proof that nothing runs, and on one machine no record can lag.
            seen.certain = bool(seen.scheduler_id)
        return observations

    def killed(self, folders: Mapping[str, str]) -> set[str]:
        """There is no queue to ask, and a leader that runs on another host keeps touching its record."""
        usages = self.call(sweep.measure, list(folders.values()))
        return {app_id for app_id, usage in zip(folders, usages, strict=True) if usage["idle"] > ABANDONED}

    def _kill(self, app_id: str) -> None:
        """The leader sees the withdrawn key within a second, also from another host that shares the disk."""
