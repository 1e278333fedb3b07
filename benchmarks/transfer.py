"""Fetching a job's output over SSH, from OpenSSH's server on loopback to the worker's disk.

The large file is timed in turn with `ssh cat` into a file, and both include their login. Memory is the growth of a new
process's resident set at its peak. Round trips are counted by a relay.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import resource
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.models.cluster import Endpoint
from benchmarks.table import Row
from benchmarks.timing import seconds
from tests.bare import cluster, finish, shell
from tests.labs.sshd import Relay, Sshd, start_sshd

LARGE, FILES, ROUNDS = 10**9, 5000, 3
WRITE = f"""
    cd "$TORCHX_CHECKPOINT_DIR"; head -c {LARGE} /dev/urandom >large; head -c {FILES * 1000} large >joined
    mkdir small; split -b 1000 -a 4 joined small/
"""


def job_at(endpoint: Endpoint, handle: str) -> Job:
    return Job(client_for(replace(cluster("local"), endpoint=endpoint)), handle)


def download(endpoint: Endpoint, handle: str, to: Path) -> tuple[float, int]:
    """Return the seconds and the additional bytes of memory that the large file takes."""
    job, before = job_at(endpoint, handle), psutil.Process().memory_info().rss
    took = seconds(lambda: job.download("${checkpoint_dir}/large", to))
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def ssh_cat(lab: Sshd, path: str, to: Path) -> float:
    options = ["-F", os.devnull, "-q", "-i", lab.state / "user_key", f"-oUserKnownHostsFile={lab.state}/known_hosts"]
    with to.open("wb") as file:
        command = ["ssh", *options, "-oBatchMode=yes", "-p", str(lab.port), "bash@127.0.0.1", "cat", path]
        return seconds(lambda: subprocess.run(command, stdout=file, check=True))


def round_trips(lab: Sshd, handle: str, name: str, to: Path) -> int:
    with Relay(lab.port) as relay:
        job = job_at(lab.endpoint(port=relay.port), handle)
        job.status()  # The login is not the copy's cost.
        before = relay.round_trips
        job.download(f"${{checkpoint_dir}}/{name}", to / name)
        return relay.round_trips - before


def measure() -> list[Row]:
    logging.disable(logging.INFO)
    with start_sshd() as lab, tempfile.TemporaryDirectory() as folder:
        job, status = finish(client_for(replace(cluster("local"), endpoint=lab.endpoint())), shell(WRITE))
        copy, samples = Path(folder, "large"), []
        for _ in range(ROUNDS):
            plain = ssh_cat(lab, f"{status.checkpoint_dir}/large", copy)
            copy.unlink()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                samples.append((plain, *process.submit(download, lab.endpoint(), job.handle, copy).result()))
            assert copy.stat().st_size == LARGE
            copy.unlink()
        small, joined = (round_trips(lab, job.handle, name, Path(folder)) for name in ("small", "joined"))
    plain, ours, memory = map(median, zip(*samples, strict=True))
    return [
        Row(
            "A 1 GB output over SSH, against `ssh cat`",
            f"{ours / plain:.2f}x ({ours:.1f} s and {plain:.1f} s)",
            "at most 1.5x",
            ours <= 1.5 * plain,
        ),
        Row("Additional memory for that copy", f"{memory / 1e6:.0f} MB", "under 100 MB", memory < 100e6),
        Row(
            f"Round trips for {FILES:,} files of 1 KB",
            f"{small} (for the same bytes in one file, {joined})",
            "by their bytes, not their number",
            small <= 3 * joined,
        ),
    ]
