"""What measuring costs a job on `local`, in its first minute, when samples are the most frequent. The replica has nine
processes that share 500 MB, and two of the stand-in's GPUs. The cost is the CPU time of the supervisor's sampling
thread, by the kernel's count. That of nvidia-smi is left out, as the stand-in says nothing about the real one's.
"""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import psutil

from airflow_torchx.runtime.record import JobFolder
from benchmarks.table import Row
from tests.bare import client, python, submit, wait_for_line
from tests.labs.gpus import FakeGpus

SECONDS = 60
TRAINER = """
    import os, time
    held = b"x" * (500 << 20)
    if all(os.fork() for _ in range(8)):
        print("ready")
    time.sleep(600)
"""


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as root:
        with patch.dict(os.environ, PATH=f"{FakeGpus(Path(root), count=2).bin}:{os.environ['PATH']}"):
            job = submit(client("local"), python(TRAINER, gpu=2))
        wait_for_line(job, "ready")
        status = job.status()
        folder, (supervisor,) = JobFolder(status.job_dir), psutil.Process(int(status.scheduler_id)).children()
        records, end = set(), time.monotonic() + SECONDS
        while time.monotonic() < end:
            records.add(Path(folder.record).read_bytes())
            time.sleep(0.2)
        threads = [thread for thread in supervisor.threads() if thread.id != supervisor.pid]
        share = sum(thread.user_time + thread.system_time for thread in threads) / SECONDS
        samples = len(Path(folder.stream("worker/0", "usage")).read_bytes().splitlines())
        job.cancel()
    return [
        Row("Sampling a replica", f"{share:.2%} of a core", "under 0.5%", samples > 0 and share < 0.005),
        Row("Samples appended for a replica", f"{samples} in the first minute", "6 to 30", 6 <= samples <= 30),
        Row("Writes of the job's record", f"{len(records)} in the first minute", "at most 30", len(records) <= 30),
    ]
