"""Queued jobs on real Slurm with accounting. Ours, submitit's watcher and a bare `squeue` take turns, and each figure
is the median of 25 rounds. Stock TorchX describes as many jobs of its own, one by one. For "running", the same jobs are
given the record and the log of a running job, which we then check in each round.
"""

from __future__ import annotations

import logging
import subprocess
from functools import partial

from submitit.slurm.slurm import SlurmInfoWatcher
from torchx.schedulers.slurm_scheduler import create_scheduler

from airflow_torchx.backends.slurm.parsing import SQUEUE_FIELDS
from airflow_torchx.client.watcher import Watch, poll_with_others
from airflow_torchx.models.handle import new_key
from benchmarks.running import give_files
from benchmarks.table import Row
from benchmarks.timing import medians, peak_bytes, seconds
from tests.bare import client, role, spec
from tests.labs import wait_until
from tests.labs.slurm import SlurmLab, start_slurm


def compare(lab: SlurmLab, jobs: dict[str, str]) -> dict[str, float]:
    """Time each way of learning the state of all `jobs`, given as app ids with Slurm's ids."""
    wait_until(
        lambda: (
            len(lab.run("sacct", "-nXP", "--format=JobID", f"--jobs={','.join(jobs.values())}").split()) >= len(jobs)
        ),
        "the accounts",
        timeout=600,
    )
    # With so short an interval, each round shares its answer as in a triggerer, and can never reuse the last one.
    ours, watches = client("slurm"), [Watch(app_id, interval=1e-6) for app_id in jobs]
    submitit = SlurmInfoWatcher()
    for job_id in jobs.values():
        submitit.register_job(job_id)

    def by_submitit() -> None:
        submitit.update()
        assert {submitit.get_state(job_id, mode="cache") for job_id in jobs.values()} == {"PENDING"}

    def by_us() -> None:
        assert {update.status.state.name for update in poll_with_others(ours, watches)} == {"PENDING"}

    squeue = ["squeue", "--me", "--noheader", f"--Format={SQUEUE_FIELDS}"]
    with lab.recording() as calls:
        by_us()
    rivals = {"ours": by_us, "submitit": by_submitit, "squeue": lambda: subprocess.check_output(squeue)}
    return {**medians(rivals, 25), "commands": len(calls), "memory": peak_bytes(by_us)}


def by_stock(lab: SlurmLab, counts: tuple[int, ...]) -> dict[int, float]:
    """Stock TorchX reads a role from a job's name, and raises on ours. So it gets as many jobs of its own."""
    sbatch = ("sbatch", "--parsable", "--job-name=worker-0", "--begin=now+1days", "--wrap=true")
    job_ids = [lab.run(*sbatch) for _ in range(max(counts))]
    wait_until(lambda: lab.run("sacct", "-nXP", f"--jobs={job_ids[-1]}"), "the accounts")
    stock = create_scheduler("bench")
    each = [seconds(partial(stock.describe, job_id)) for job_id in job_ids]
    return {count: sum(each[:count]) for count in counts}


def measure() -> list[Row]:
    logging.disable(logging.INFO)
    found, jobs = {}, {}
    with start_slurm() as lab, lab.activated():
        held = client("slurm", sbatch_args=["--begin=now+1days"])
        for count in (100, 200, 1000):
            while len(jobs) < count:
                app_id, job_id, _ = held.start(spec(role("true")), new_key("bench"))
                jobs[app_id] = job_id
            found[count] = compare(lab, jobs)
        give_files(held.statuses(list(jobs)).values())
        running = compare(lab, jobs)
        stock = by_stock(lab, (200, 1000))
    small, large = found[100], found[1000]
    rows = [
        Row(f"Slurm commands per round, {n:,} jobs", f"{found[n]['commands']}", "at most 3", found[n]["commands"] <= 3)
        for n in (200, 1000)
    ]
    rows += [
        Row(
            f"A round of {n:,} Slurm jobs, against stock `describe`",
            f"{stock[n] / found[n]['ours']:,.0f}x faster ({found[n]['ours'] * 1000:.0f} ms, {stock[n]:.1f} s)",
            "at least 100x",
            stock[n] / found[n]["ours"] >= 100,
        )
        for n in (200, 1000)
    ]
    for rival, what, limit in ("submitit", "submitit's watcher", 1), ("squeue", "one bare `squeue`", 3):
        for state, times in ("queued", large), ("running", running):
            ours, theirs = times["ours"], times[rival]
            result = f"{ours / theirs:.2f}x its time ({ours * 1000:.0f} ms, {theirs * 1000:.0f} ms)"
            rows.append(Row(f"1,000 {state} jobs, against {what}", result, f"at most {limit}x", ours <= limit * theirs))
    slower, larger = large["ours"] / small["ours"], large["memory"] / small["memory"]
    result = f"{slower:.1f}x the time, {larger:.1f}x the memory"
    return [*rows, Row("A round, from 100 to 1,000 jobs", result, "at most 10x", max(slower, larger) <= 10)]
