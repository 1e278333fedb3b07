"""From submitting two replicas until both run, with Slurm's default backfill settings. The median of 7, in turns."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from statistics import median

from torchx.schedulers.slurm_scheduler import create_scheduler
from torchx.specs import AppDef

from benchmarks.table import Row
from benchmarks.timing import seconds
from tests.bare import backend, role, submit
from tests.labs import wait_until
from tests.labs.slurm import start_slurm

ROUNDS = 7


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
        "ours": lambda command: submit(backend("slurm"), replicas(command)),
        "bare": lambda command: subprocess.check_output(["sbatch", "-n2", f"--wrap=srun {' '.join(command)}"]),
    }
    samples: dict[str, list[float]] = {name: [] for name in ways}
    defaults = "SchedulerParameters=bf_interval=30,sched_interval=60,batch_sched_delay=3"
    with start_slurm(conf=defaults) as lab, lab.activated(), tempfile.TemporaryDirectory() as folder, chdir(folder):
        for _ in range(ROUNDS):
            for name, start in ways.items():
                samples[name].append(until_both_run(start, folder))
                wait_until(lambda: not lab.queue(), "an empty queue")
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
