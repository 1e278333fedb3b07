"""A job on real Slurm that waits, is preempted once, and then finishes."""

import os

import pytest

from tests.bare import client, shell, submit, wait_for_line, wait_for_state
from tests.labs import wait_until

TRAINER = """
    [ -e "$TORCHX_CHECKPOINT_DIR/saved" ] && exec sleep 2
    sleep 4; touch "$TORCHX_CHECKPOINT_DIR/saved"; sleep 5; echo ready; sleep 600
"""


def accounted(slurm, job_id, monkeypatch):
    monkeypatch.setenv("SLURM_TIME_FORMAT", "%s")
    fields = "State,Submit,Start,End,CPUTimeRAW"
    rows = slurm.run("sacct", "--duplicates", "-XnP", f"--format={fields}", f"--jobs={job_id}").splitlines()
    return [row.split("|") for row in rows]


def test_usage_agrees_with_sacct_and_lost_seconds_with_the_checkpoint(slurm, monkeypatch):
    labels = {"dag_id": "llm", "task_id": "train", "run_id": "r1"}
    job = submit(client("slurm", sbatch_args="--begin=now+4"), shell(TRAINER, cpu=2, gpu=1), labels=labels)
    wait_for_line(job, "ready")
    running = job.status()
    assert slurm.queue(f"--jobs={running.scheduler_id}", fields="%k") == ["airflow dag_id=llm task_id=train run_id=r1"]
    saved_at = os.path.getmtime(f"{running.checkpoint_dir}/saved")
    slurm.run("sbatch", "-purgent", "-N3", "--exclusive", "-o/dev/null", "--wrap=true")
    wait_for_state(job, "PENDING")
    slurm.restart_soon(running.scheduler_id)
    status = job.wait(180)
    usage = status.usage
    assert status.error is None

    wait_until(lambda: accounted(slurm, running.scheduler_id, monkeypatch)[-1][0] == "COMPLETED", "accounting")
    rows = [list(map(int, row[1:])) for row in accounted(slurm, running.scheduler_id, monkeypatch)]
    assert len(rows) == 2
    print(usage, rows, rows[0][2] - saved_at)
    ran = sum(end - start for _, start, end, _ in rows)
    # sacct also counts the time in which Slurm ends a job's steps, which a busy machine stretches.
    slack = max(2, os.getloadavg()[0])
    assert usage["queued_seconds"] == pytest.approx(sum(start - submit for submit, start, *_ in rows), abs=slack)
    assert usage["run_seconds"] == pytest.approx(ran, abs=slack)
    assert usage["cpu_hours"] * 3600 == pytest.approx(sum(row[3] for row in rows), abs=2 * slack)
    assert usage["gpu_hours"] * 3600 == pytest.approx(ran, abs=slack)
    assert usage["lost_seconds"] == pytest.approx(rows[0][2] - saved_at, abs=slack)
