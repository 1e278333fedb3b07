"""Sweeps on real Slurm, in a partition of 4 CPUs. Each figure is one run.

Trials of 1 s go through Airflow's four services, as one task with `each` and as mapped tasks, timed from the DAG run's
start to its end. Trials of `true` are timed from the submission until the job is seen to have ended: with `each`, with
`xargs -P 4` in a plain sbatch job, and with HyperQueue's server and one worker in a plain sbatch job, writing no output
files. submitit's array makes a job of each trial and is slow, so it gets a twentieth of the trials, and `each` is timed
again on that number. The memory is the sum of the peaks of the leader and of what the submitter allocates.
The files are those that the trials of `true` leave, with a workspace of one file. SWEEP_SCALE=0.1 runs a tenth of it.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import submitit

from airflow_torchx.client.job import Job
from airflow_torchx.hooks import TorchXHook
from benchmarks.stack import start_stack
from benchmarks.table import Row
from benchmarks.timing import peak_bytes, seconds
from tests.labs import wait_until
from tests.labs.slurm import SlurmLab, start_slurm

SLOTS, PARTITION = 4, "four"
CONF = f"PartitionName={PARTITION} Nodes=n1 MaxCPUsPerNode={SLOTS}\nMaxArraySize=10001"
SCALE = float(os.environ.get("SWEEP_SCALE", "1"))
HOURS = 4 * 3600


def scaled(count: int) -> int:
    return max(SLOTS, round(count * SCALE))


def through_airflow() -> Row:
    trials, took, calls = scaled(200), {}, {}
    with start_stack(nodes=1, conf=CONF) as stack:
        stack.add_dags("sweep", {"trials": trials, "slots": SLOTS, "partition": PARTITION})
        for dag in "each", "mapped":
            with stack.slurm.recording() as commands:
                assert stack.airflow.trigger(dag).wait(HOURS) == "success"
            query = "select extract(epoch from end_date - start_date) from dag_run where dag_id = %s"
            took[dag] = float(stack.airflow.sql(query, dag)[0][0])
            calls[dag] = sum(line.startswith("sbatch") and "--test-only" not in line for line in commands)
    ratio = took["mapped"] / took["each"]
    return Row(
        f"{trials} trials of 1 s on {SLOTS} slots, `each` against mapped tasks",
        f"{ratio:.1f}x faster ({took['each']:.0f} s, {took['mapped']:.0f} s), {calls['each']} `sbatch`",
        "at least 5x, with 1 `sbatch`",
        ratio >= 5 and calls["each"] == 1,
    )


def submit(folder: Path, trials: int) -> Job:
    hook = TorchXHook(scheduler="slurm", cfg={"partition": PARTITION, "job_root": f"{folder}/root-{trials}"})
    size = {"num_replicas": SLOTS, "cpu": 1, "memMB": 100}
    return hook.submit(entrypoint="true", args=["${item}"], each=range(trials), workspace=folder / "code", **size)


def run_each(lab: SlurmLab, folder: Path, trials: int) -> None:
    job = submit(folder, trials)
    wait_for_queue(lab)
    assert job.wait(60).progress["done"] == trials


def run_script(lab: SlurmLab, folder: Path, script: str) -> None:
    done = Path(tempfile.mkdtemp(dir=folder), "done")
    size = f"--partition={PARTITION}", f"--cpus-per-task={SLOTS}", "--mem=400"
    lab.run("sbatch", *size, f"--output={done}.log", f"--wrap={script} && touch {done}")
    wait_for_queue(lab)
    assert done.exists(), Path(f"{done}.log").read_text()


def run_submitit(lab: SlurmLab, folder: Path, trials: int) -> None:
    executor = submitit.SlurmExecutor(folder / "submitit")
    executor.update_parameters(partition=PARTITION, mem="100M", array_parallelism=SLOTS)
    jobs = executor.map_array(subprocess.call, [["true"]] * trials)
    wait_for_queue(lab)
    assert [job.result() for job in jobs] == [0] * trials


def wait_for_queue(lab: SlurmLab) -> None:
    wait_until(lambda: not lab.queue(), "the job to end", timeout=HOURS, interval=0.2)


def against_rivals(lab: SlurmLab, folder: Path) -> list[Row]:
    trials, program = scaled(2000), Path(__file__).with_name("dags") / "hyperqueue_trials.py"
    ours = seconds(lambda: run_each(lab, folder, trials))
    xargs = seconds(lambda: run_script(lab, folder, f"seq {trials} | xargs -n 1 -P {SLOTS} true"))
    hyperqueue = seconds(lambda: run_script(lab, folder, f"{sys.executable} {program} {trials} {SLOTS}"))
    extra = (ours - xargs) / trials * 1000
    return [
        Row(
            f"{trials:,} trials of `true`, against `xargs -P`",
            f"{extra:+.1f} ms a trial ({ours:.1f} s, {xargs:.1f} s); HyperQueue took {hyperqueue:.1f} s",
            "at most 10 ms more",
            extra <= 10,
        ),
        files_left(folder / f"root-{trials}"),
    ]


def against_submitit(lab: SlurmLab, folder: Path) -> Row:
    trials = scaled(100)
    ours = seconds(lambda: run_each(lab, folder, trials))
    array = seconds(lambda: run_submitit(lab, folder, trials))
    return Row(
        f"{trials} trials of `true`, against submitit's array",
        f"{array / ours:.1f}x faster ({ours:.1f} s, {array:.1f} s)",
        "faster",
        ours < array,
    )


def files_left(root: Path) -> Row:
    copies = len(list(root.rglob("train.py")))
    paths = [path for path in root.rglob("*") if path.relative_to(root).parts[0] != "store"]
    of_items = [path for path in paths if re.search(r"^\d+(\.|$)|\.\d+\.", path.name)]
    return Row(
        "Files left on the shared disk",
        f"{copies} copy of the workspace, {len(of_items)} files or folders of items, {len(paths)} in all",
        "1 copy, and nothing empty for an item",
        copies == 1 and not of_items,
    )


def time_and_memory(folder: Path, trials: int) -> tuple[float, int]:
    jobs, leader, began = [], 0, time.perf_counter()
    submitter = peak_bytes(lambda: jobs.append(submit(folder, trials)))
    while not jobs[0].status().ended:
        for process in psutil.process_iter(["cmdline"]):
            if re.search(rf"slurm\.leader {folder}/", " ".join(process.info["cmdline"] or ())):
                with suppress(OSError, IndexError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    leader = max(leader, int(status.split("VmHWM:")[1].split()[0]) * 1024)
        time.sleep(0.25)
    assert leader
    assert jobs[0].status().progress["done"] == trials
    return time.perf_counter() - began, submitter + leader


def growth(folder: Path) -> Row:
    few, many = scaled(1000), scaled(10_000)
    (short, small), (long, large) = (time_and_memory(folder, trials) for trials in (few, many))
    return Row(
        f"From {few:,} to {many:,} items",
        f"{long / short:.1f}x the time ({long:.1f} s), {large / small:.1f}x the memory ({large / 2**20:.0f} MiB)",
        f"at most {many / few:.0f}x",
        max(long / short, large / small) <= many / few,
    )


def measure() -> list[Row]:
    rows = [through_airflow()]
    with start_slurm(nodes=1, conf=CONF) as lab, lab.activated(), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "code").mkdir()
        (folder / "code/train.py").write_text("pass\n")
        return [*rows, *against_rivals(lab, folder), against_submitit(lab, folder), growth(folder)]
