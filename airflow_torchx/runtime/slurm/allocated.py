"""Reads what Slurm gave a job, which may be more than it asked for, and how long the job waited."""

from __future__ import annotations

import os
import re
import time

from airflow_torchx.runtime.slurm.query import squeue
from airflow_torchx.runtime.units import megabytes_in
from airflow_torchx.runtime.usage.meter import Allocated

_FIELDS = "SubmitTime:|,StartTime:|,tres-alloc:"
_ROW = re.compile(r"^(\d+)\|(\d+)\|(\S*cpu=\S+)", re.MULTILINE)


def ask_slurm(job_id: str, asked: Allocated, *, is_script: bool) -> Allocated:
    """Return Slurm's own figures, and those of ``asked`` where it has none."""
    if is_script:
        hosts = int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)
        is_sampled = hosts == 1 and "SLURM_HET_SIZE" not in os.environ
        asked = asked._replace(gpus=hosts * int(os.environ.get("SLURM_GPUS_ON_NODE") or 0), is_sampled=is_sampled)
    return parse(squeue(f"--Format={_FIELDS}", f"--jobs={job_id}"), asked, time.time(), is_script=is_script)


def parse(listing: str, asked: Allocated, now: float, *, is_script: bool) -> Allocated:
    """Read squeue's rows, of which a heterogeneous job has one for each part."""
    rows = _ROW.findall(listing)
    if not rows:
        return asked
    submitted, started, _ = rows[0]
    resources = ",".join(row[2] for row in rows)
    memory = re.search(r"\bmem=([\d.]+)([KMGT])", resources) if is_script else None
    return asked._replace(
        cpus=sum(map(int, re.findall(r"\bcpu=(\d+)", resources))),
        # GPUs are listed only where the site's accounting tracks them.
        gpus=sum(map(int, re.findall(r"\bgres/gpu=(\d+)", resources))) or asked.gpus,
        memory_mb=round(float(memory[1]) * megabytes_in(memory[2])) if memory else asked.memory_mb,
        queued_seconds=max(int(started) - int(submitted), 0),
        # Slurm names only the second in which the job started.
        elapsed=max(now - (int(started) + 0.5), 0),
    )


def seconds_in(duration: str) -> int | None:
    """Read a duration as squeue prints it: ``[[days-]hours:]minutes:seconds``."""
    parts = re.match(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)
    return sum(int(part or 0) * unit for part, unit in zip(parts.groups(), (86400, 3600, 60, 1))) if parts else None
