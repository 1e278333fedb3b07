"""Jobs on `local`. The start is the wall time of 160 replicas, times the cores, per replica; the median of 3. The flood
comes from a program that computes between its lines. Its time is set against the same program writing to a plain file,
as the median of 9 pairs of runs; in one more run a watcher follows it live.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from statistics import median

import psutil

from airflow_torchx.core.handle import Handle
from airflow_torchx.jobs.watcher import Watch, follow
from benchmarks.table import Row
from benchmarks.timing import peak_bytes
from tests.bare import backend, role, submit
from tests.labs import wait_until

MB, PAIRS = 10**6, 9
# A job that computes between its lines, as any does, and still prints some 100 MB a second. It times itself.
FLOOD = """
import hashlib, os, resource, sys, time
megabytes, end = int(sys.argv[1]), sys.argv[2].encode()
block, started = (b"x" * 99 + end) * 1000, time.perf_counter()
for _ in range(megabytes * 10):
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", 3000)
    sys.stdout.buffer.write(block)
sys.stdout.flush()
took = time.perf_counter() - started
peak = open(f"/proc/{os.getppid()}/status").read().split("VmHWM:")[1].split()[0]
open(os.environ["TORCHX_RESULT_FILE"], "w").write(f"[{took}, {peak}000]")
"""


def gang(replicas: int) -> tuple[float, int, int, int]:
    """Return the seconds until all replicas run, and the memory of the largest supervisor, the leader, and all."""
    with tempfile.TemporaryDirectory() as marks:
        started = time.perf_counter()
        job = submit(
            backend("local"), role("sh", "-c", f': >"{marks}/$TORCHX_REPLICA_ID"; exec sleep 600', replicas=replicas)
        )
        wait_until(lambda: len(list(Path(marks).iterdir())) == replicas, interval=0.01)
        took = time.perf_counter() - started
    leader = psutil.Process(int(job.status().scheduler_id))
    sizes = [process.memory_info().rss for process in (leader, *leader.children())]
    job.cancel()
    return took, max(sizes[1:]), sizes[0], sum(sizes)


def flood(megabytes: int, end: str, *, watched: bool = False) -> tuple[float, int, int]:
    """Return the job's own seconds, the supervisor's peak memory, and the peak memory of a watcher that follows it."""
    local = backend("local")
    job = submit(local, role(sys.executable, "-c", FLOOD, megabytes, end))
    watch = Watch(Handle.parse(job.handle).app_id)
    watcher = peak_bytes(lambda: deque(follow(local, watch), maxlen=0)) if watched else 0
    status = job.wait()
    shutil.rmtree(status.job_dir)
    return (*status.result, watcher)


def bare_flood(megabytes: int, end: str) -> float:
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryFile(dir=Path.home()) as log:
        env = {"TORCHX_RESULT_FILE": result.name, "PYTHONUNBUFFERED": "1"}
        subprocess.run([sys.executable, "-c", FLOOD, str(megabytes), end], stdout=log, env=env, check=True)
        return float(result.read()[1:].split(",")[0])


def measure() -> list[Row]:
    gang(1)
    few, memory, _, few_total = sorted(gang(16) for _ in range(3))[1]
    many, _, leader, many_total = sorted(gang(160) for _ in range(3))[1]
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
    _, *small = flood(10, "\n", watched=True)
    for what, megabytes, end in ("A 1 GB log", 1000, "\n"), ("A 100 MB line", 100, "y"):
        runs = [(bare_flood(megabytes, end), *flood(megabytes, end)) for _ in range(PAIRS)]
        changes = [ours / bare - 1 for bare, ours, *_ in runs]
        slower, spread = median(changes), f"{min(changes):+.0%} to {max(changes):+.0%}"
        _, *large = flood(megabytes, end, watched=True)
        sizes = [f"{now / MB:.1f} MB ({then / MB:.1f})" for now, then in zip(large, small, strict=True)]
        same = all(now <= then * 1.1 for now, then in zip(large, small, strict=True))
        rows += [
            Row(f"{what}: memory of supervisor, watcher (for 10 MB)", ", ".join(sizes), "the same, within 10%", same),
            Row(
                f"{what}: the job's time, against a plain file",
                f"{slower:+.1%} (pairs from {spread})",
                "at most +5%",
                slower <= 0.05,
            ),
        ]
    return rows
