"""From submitting two replicas until both run, with Slurm's default backfill settings. The median of 7, in turns.

Each submission follows a rest, so that none waits out the `batch_sched_delay` of the one before. Stock TorchX's job
starts only in a backfill pass. As on a cluster in use, a job that waits keeps those passes 30 s apart, and stock's
submissions are spread evenly between them.
"""

from __future__ import annotations

import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from statistics import median

from torchx.schedulers.slurm_scheduler import create_scheduler
from torchx.specs import AppDef

from benchmarks.table import Row
from benchmarks.timing import seconds
from tests.bare import client, role, submit
from tests.labs import wait_until
from tests.labs.slurm import start_slurm

ROUNDS = 7
BACKFILL, REST = 30, 4


def until_both_run(start: Callable[[list[str]], object], folder: str) -> float:
    marks = Path(tempfile.mkdtemp(dir=folder))

    def run() -> None:
        start(["mktemp", f"--tmpdir={marks}"])
        wait_until(lambda: len(list(marks.iterdir())) == 2, "both replicas", interval=0.01)

    return seconds(run)


def measure() -> list[Row]:
    def replicas(command: list[str]):
        return role(*command, replicas=2, cpu=1, gpu=0, memMB=100)

    ways = {
        "stock": lambda command: create_scheduler("bench").submit(AppDef("bench", [replicas(command)]), {}),
        "ours": lambda command: submit(client("slurm"), replicas(command)),
        "bare": lambda command: subprocess.check_output(["sbatch", "-n2", f"--wrap=srun {' '.join(command)}"]),
    }
    samples: dict[str, list[float]] = {name: [] for name in ways}
    defaults = f"SchedulerParameters=bf_interval={BACKFILL},sched_interval=60,batch_sched_delay=3"
    with start_slurm(conf=defaults) as lab, lab.activated(), tempfile.TemporaryDirectory() as folder, chdir(folder):
        waiting = lab.run("sbatch", "--parsable", "--begin=now+1days", "--wrap=true")
        until_both_run(ways["stock"], folder)
        last_pass = time.monotonic()
        for turn in range(ROUNDS):
            for name in ("ours", "bare", "stock"):
                wait_until(lambda: lab.queue(fields="%i") == [waiting], "the last job to end")
                time.sleep(REST + (turn + 0.5) / ROUNDS)  # Slurm looks at its queue once a second.
                if name == "stock":
                    time.sleep((last_pass + BACKFILL * (turn + 0.5) / ROUNDS - time.monotonic()) % BACKFILL)
                samples[name].append(until_both_run(ways[name], folder))
            last_pass = time.monotonic()
    ours, stock, bare = (median(samples[name]) for name in ("ours", "stock", "bare"))
    return [
        Row(
            "Submit to running, 2 replicas, against stock TorchX",
            f"{stock / ours:.0f}x faster ({ours:.1f} s, {stock:.1f} s)",
            "at least 10x",
            stock / ours >= 10,
        ),
        Row("The same, against bare `sbatch`", f"{ours - bare:+.1f} s ({bare:.1f} s)", "within 1 s", ours - bare <= 1),
    ]
