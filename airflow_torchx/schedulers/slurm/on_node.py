"""Inside a Slurm job: the batch step leads, and one srun for each size of replica starts the supervisors."""

from __future__ import annotations

import os
import re
import time
from typing import cast

from airflow_torchx.node import clerk, record
from airflow_torchx.node.allocation import Allocation, module_command, own_names
from airflow_torchx.node.record import JobFolder

# The leader decides what a replica's exit means for the others, whatever the site's defaults for srun are.
_SRUN = ["srun", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", "--input=none"]

_NO_ANSWER = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were|Connection (refused|reset|timed out)"
    r"|temporarily (unavailable|unable)|standby mode|Communication (connection|shutdown) failure|Transport endpoint"
    r"|[Mm]unge|Protocol authentication error|Unexpected (message received|missing socket)|rate limit"
    r"|Message (receive|send) failure"
)


def is_outage(complaint: str) -> bool:
    """Tell a controller that did not answer from one that said no, here and on the worker."""
    return _NO_ANSWER.search(complaint) is not None


class SlurmAllocation(Allocation):
    _config: str | None = None

    def addresses(self) -> list[str]:
        return own_names(os.environ.get("SLURMD_NODENAME"))[::-1]

    def start_supervisors(self, port: int) -> None:
        steps = self.plan["scheduler"]["steps"]
        if not steps:  # A batch script, which runs here and calls srun itself.
            super().start_supervisors(port)
        seat = 0
        for number, step in enumerate(steps):
            part = [f"--het-group={number}"] if len(steps) > 1 else []
            options = [*part, *step["arguments"], *self.plan["scheduler"]["srun_args"]]
            self.spawn([*_SRUN, *options, *self.supervisor_command(port, seat, "SLURM_PROCID")])
            seat += step["tasks"]

    def trouble(self) -> str | None:
        """An srun that finds the controller down is run again, for as long as the leader waits."""
        said = (record.read(self.folder.scheduler_log) or "")[-500:]
        if is_outage(said):
            for ended in [starter for starter in self._starters if starter.poll() is not None]:
                self._starters.remove(ended)
                self.spawn(cast("list[str]", ended.args))
            return None
        return super().trouble()

    def ask_to_save(self, name: str) -> None:
        if not self.plan["scheduler"]["steps"]:
            hosts = os.environ["SLURM_JOB_NUM_NODES"]
            everywhere = [f"--nodes={hosts}", f"--ntasks={hosts}", "--ntasks-per-node=1"]
            # The script's own steps may hold all that the job has.
            beside = ["--overlap", "--mem=0", "--gres=none"]
            self.spawn([*_SRUN, *everywhere, *beside, *module_command(f"{__name__}_save", name)])

    def signals_programs(self) -> bool:
        """With cgroups, as at most sites, Slurm signals only its tasks, which are the supervisors."""
        if self._config is None:
            self._config = clerk.run(["scontrol", "show", "config"], "", 10, {})["stdout"]
        return re.search(r"proctrack/linuxproc|SignalChildrenProcesses *= *yes", self._config) is not None

    def warning_seconds(self) -> float:
        return float(self.plan["scheduler"]["warning"])

    def seconds_left(self) -> float | None:
        """Slurm rounds the limit up to minutes, and the site may set one of its own."""
        if os.environ.get("SLURM_JOB_END_TIME", "").isdecimal():
            return int(os.environ["SLURM_JOB_END_TIME"]) - time.time()
        if not (self.plan["checkpoint_signal"] or self.warning_seconds()):
            return None
        listing = ["squeue", "--noheader", "--format=%L", f"--jobs={self.scheduler_id}"]
        left = re.match(
            r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", clerk.run(listing, "", 30, {"drop": ["SQUEUE_*"]})["stdout"]
        )
        if not left:
            return super().seconds_left()
        return sum(int(part or 0) * unit for part, unit in zip(left.groups(), (86400, 3600, 60, 1)))


def main(arguments: list[str]) -> int:
    from airflow_torchx.node.leader import lead  # The worker imports this module too, and needs no leader.

    folder = JobFolder(arguments[0])
    return lead(SlurmAllocation(folder, record.read_plan(folder), os.environ["SLURM_JOB_ID"]))
