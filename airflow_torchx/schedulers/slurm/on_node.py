"""Inside a Slurm job: the batch step leads, and one srun for each size of replica starts the supervisors."""

from __future__ import annotations

import os
import re
import time

from airflow_torchx.node import clerk, record
from airflow_torchx.node.allocation import Allocation, own_names
from airflow_torchx.node.leader import lead
from airflow_torchx.node.record import JobFolder

# The leader decides what a replica's exit means for the others, whatever the site's defaults for srun are.
_SRUN = ["srun", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", "--input=none"]


class SlurmAllocation(Allocation):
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

    def seconds_left(self) -> float | None:
        """Slurm rounds the limit up to minutes, and the site may set one of its own."""
        if os.environ.get("SLURM_JOB_END_TIME", "").isdecimal():
            return int(os.environ["SLURM_JOB_END_TIME"]) - time.time()
        if not self.plan["checkpoint_signal"]:
            return None
        listing = ["squeue", "--noheader", "--format=%L", f"--jobs={self.scheduler_id}"]
        left = re.match(
            r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", clerk.run(listing, "", 30, {"drop": ["SQUEUE_*"]})["stdout"]
        )
        if not left:
            return super().seconds_left()
        return sum(int(part or 0) * unit for part, unit in zip(left.groups(), (86400, 3600, 60, 1)))


def main(arguments: list[str]) -> int:
    folder = JobFolder(arguments[0])
    return lead(SlurmAllocation(folder, record.read_plan(folder), os.environ["SLURM_JOB_ID"]))
