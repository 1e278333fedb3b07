"""Jobs on `local`. The start is the wall time of 160 replicas, times the cores, per replica; the median of 3. The flood
comes from a program that computes between its lines. Its time is set against the same program writing to a plain file,
as the median of 9 pairs of runs (41 for the line). A shared machine's speed drifts far more than 5% from run to run, so
that time is also given per CPU second of the program's computing; both must hold. A watcher follows one more run.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.models.handle import Handle
from benchmarks.table import Row
from benchmarks.timing import peak_bytes
from tests.bare import client, role, submit
from tests.labs import wait_until

MB = 10**6
# A job that computes between its lines, as any does, and still prints some 100 MB a second. It times itself.
FLOOD = """
import hashlib, os, sys, time
megabytes, end = int(sys.argv[1]), sys.argv[2].encode()
block, started, computing = (b"x" * 99 + end) * 1000, time.perf_counter(), 0
for _ in range(megabytes * 10):
    before = time.thread_time()
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", 3000)
    computing += time.thread_time() - before
    sys.stdout.buffer.write(block)
sys.stdout.flush()
took = time.perf_counter() - started
peak = open(f"/proc/{os.getppid()}/status").read().split("VmHWM:")[1].split()[0]
open(os.environ["TORCHX_RESULT_FILE"], "w").write(f"[{took}, {computing}, {peak}000]")
"""


class Flood(NamedTuple):
    seconds: float
    computing: float
    #: Peak bytes.
    supervisor: int
    watcher: int = 0


def group(replicas: int) -> tuple[float, int, int, int]:
    """Return the seconds until all replicas run, and the memory of the largest supervisor, the leader, and all."""
    with tempfile.TemporaryDirectory() as marks:
        started = time.perf_counter()
        job = submit(
            client("local"), role("sh", "-c", f': >"{marks}/$TORCHX_REPLICA_ID"; exec sleep 600', replicas=replicas)
        )
        wait_until(lambda: len(list(Path(marks).iterdir())) == replicas, interval=0.01)
        took = time.perf_counter() - started
    leader = psutil.Process(int(job.status().scheduler_id))
    sizes = [process.memory_info().rss for process in (leader, *leader.children())]
    job.cancel()
    return took, max(sizes[1:]), sizes[0], sum(sizes)


def flood(megabytes: int, end: str, *, watched: bool = False) -> Flood:
    local = client("local")
    job = submit(local, role(sys.executable, "-c", FLOOD, megabytes, end))
    watch = Watch(Handle.parse(job.handle).app_id)
    watcher = peak_bytes(lambda: deque(follow(local, watch), maxlen=0)) if watched else 0
    status = job.wait()
    shutil.rmtree(status.job_dir)
    return Flood(*status.result, watcher)


def bare_flood(megabytes: int, end: str) -> Flood:
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryFile(dir=Path.home()) as log:
        env = {"TORCHX_RESULT_FILE": result.name, "PYTHONUNBUFFERED": "1"}
        subprocess.run([sys.executable, "-c", FLOOD, str(megabytes), end], stdout=log, env=env, check=True)
        return Flood(*json.load(result))


def measure() -> list[Row]:
    group(1)
    few, memory, _, few_total = sorted(group(16) for _ in range(3))[1]
    many, _, leader, many_total = sorted(group(160) for _ in range(3))[1]
    # With all cores busy starting them, each costs its share of the cores' time.
    each = many * len(psutil.Process().cpu_affinity()) / 160
    rows = [
        Row("The supervisor's memory (RSS)", f"{memory / MB:.1f} MB", "at most 20 MB", memory <= 20 * MB),
        Row("The job's one leader, with 160 replicas", f"{leader / MB:.1f} MB", "at most 20 MB", leader <= 20 * MB),
        Row("The supervisor's start, per replica", f"{each * 1000:.0f} ms", "at most 150 ms", each <= 0.15),
        Row(
            "From 16 to 160 replicas",
            f"{many / few:.1f}x the time, {many_total / few_total:.1f}x the memory",
            "at most 10x",
            max(many / few, many_total / few_total) <= 10,
        ),
    ]
    small = flood(10, "\n", watched=True)[2:]
    for what, megabytes, end, pairs in ("A 1 GB log", 1000, "\n", 9), ("A 100 MB line", 100, "y", 41):
        runs = [(bare_flood(megabytes, end), flood(megabytes, end)) for _ in range(pairs)]
        changes = [ours.seconds / bare.seconds - 1 for bare, ours in runs]
        steady = median((ours.seconds / ours.computing) / (bare.seconds / bare.computing) - 1 for bare, ours in runs)
        slower = f"{median(changes):+.1%} ({min(changes):+.0%} to {max(changes):+.0%}); per CPU second {steady:+.1%}"
        large = flood(megabytes, end, watched=True)[2:]
        sizes = [f"{now / MB:.1f} MB ({then / MB:.1f})" for now, then in zip(large, small, strict=True)]
        same = all(now <= then * 1.1 for now, then in zip(large, small, strict=True))
        rows += [
            Row(f"{what}: memory of supervisor, watcher (for 10 MB)", ", ".join(sizes), "the same, within 10%", same),
            Row(
                f"{what}: the job's time, against a plain file",
                slower,
                "at most +5%",
                max(median(changes), steady) <= 0.05,
            ),
        ]
    return rows
