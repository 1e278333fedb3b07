"""A 2-node run on real Slurm and real Airflow that is preempted, loses a node and hangs, each at a fixed step.

It runs with `Recovery`, blocking and deferred, and then with plain retries at their best: no `retry_delay`, and an
`execution_timeout` just above the length of a calm run, as nothing else ends a hang. RECOVERY_STEPS sets that length.
The scheduler's verdicts and the submissions are timed from outside, by asking squeue five times a second.
"""

from __future__ import annotations

import os
import sys
import time
from itertools import pairwise
from typing import NamedTuple

from benchmarks.stack import Stack, start_stack
from benchmarks.table import Row
from tests.bare import client, finish, shell
from tests.labs import wait_until
from tests.labs.services import FINAL

STEP_SECONDS, POLL, STALL_TIMEOUT, GRACE = 0.1, 2, 5, 2
#: The second replica fails once. The first ignores SIGTERM, so the restart has to wait out the whole grace period.
FAILS_ONCE = """
    cd "$MARKS"
    if [ -e failed ]; then date +%s.%N >>restarted; exit; fi
    if [ "$TORCHX_REPLICA_ID" = 0 ]; then trap '' TERM; touch deaf; exec sleep 600; fi
    until [ -e deaf ]; do sleep 0.1; done
    date +%s.%N >failed
    exit 1
"""


class Night(NamedTuple):
    #: From the first submission to the last job's end.
    seconds: float
    #: From each job's end to the next one's submission.
    gaps: list[float]
    #: From Airflow's decision to run the task to its first submission.
    worker_start: float


def run_night(stack: Stack, rival: str) -> Night:
    airflow, slurm, marks = stack.airflow, stack.slurm, stack.folder / rival
    marks.mkdir()
    submitted: dict[str, float] = {}
    ended: dict[str, float] = {}
    struck: dict[str, str] = {}
    earlier, scheduled = set(slurm.queue("--states=all")), []

    def look() -> str | None:
        for job_id, state in map(str.split, slurm.queue("--states=all", "--partition=scavenge", fields="%i %T")):
            if job_id not in earlier:
                submitted.setdefault(job_id, time.time())
                if state not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING"):
                    ended.setdefault(job_id, time.time())
        for mark in marks.iterdir():
            if mark.name not in struck and (host := mark.read_text()):
                struck[mark.name] = host
                if mark.name == "preemption":
                    slurm.run("sbatch", "-purgent", "-N3", "--exclusive", "-o/dev/null", "--wrap=true")
                elif mark.name == "crash":
                    slurm.stop(host)
        ((state, since),) = airflow.sql("select state, scheduled_dttm from task_instance where dag_id = %s", rival)
        if since and not scheduled:
            scheduled.append(since.timestamp())
        return state if state in FINAL else None

    run = airflow.trigger(rival)
    assert wait_until(look, f"the run with {rival}", timeout=900) == "success", run["train"].log()
    assert len(struck) == 3, struck
    slurm.start(struck["crash"])
    wait_until(lambda: slurm.run("sinfo", "-h", "-pmain", "-o%t %D") == "idle 3", "the node to be back")
    jobs = sorted(submitted, key=int)
    gaps = [submitted[after] - ended[before] for before, after in pairwise(jobs)]
    return Night(ended[jobs[-1]] - submitted[jobs[0]], gaps, submitted[jobs[0]] - scheduled[0])


def restart_delay(stack: Stack) -> float:
    """Return the seconds beyond the grace period from a replica's failure until all run again."""
    marks = stack.folder / "restart"
    marks.mkdir()
    with stack.slurm.activated():
        role = shell(FAILS_ONCE, replicas=2, max_retries=1, env={"MARKS": str(marks)})
        _, status = finish(client("slurm", grace_period=GRACE, exclusive=True), role)
    assert (status.error, status.restarts) == (None, 1), status
    return max(map(float, (marks / "restarted").read_text().split())) - float((marks / "failed").read_text()) - GRACE


def measure() -> list[Row]:
    steps = int(os.environ.get("RECOVERY_STEPS", "480"))
    useful = steps * STEP_SECONDS
    with start_stack(conf="SlurmdTimeout=15") as stack:
        times = {"poll": POLL, "stall_timeout": STALL_TIMEOUT, "timeout": max(1.25 * useful, 40)}
        stack.add_dags("recovery", {"folder": str(stack.folder), "steps": steps, **times})
        stack.airflow.trigger("warm_up").wait()  # Airflow's services are slow with their first task and trigger.
        restart = restart_delay(stack)
        nights = {rival: run_night(stack, rival) for rival in ("blocking", "deferred", "retries")}
    print(nights, file=sys.stderr)
    plain, rows = nights.pop("retries"), []
    for mode, night in nights.items():
        start = night.worker_start if mode == "deferred" else 0
        rows += [
            Row(
                f"Useful time over wall time, {useful:.0f} s of training and 3 faults, {mode}",
                f"{useful / night.seconds:.0%} (plain retries: {useful / plain.seconds:.0%})",
                "above plain retries",
                night.seconds < plain.seconds,
            ),
            Row(
                f"The scheduler's verdict to the next submission, {mode}",
                f"at most {max(night.gaps):.1f} s (plain retries: {max(plain.gaps):.1f} s)",
                f"one poll ({POLL} s) plus 2 s" + (f" plus a worker's start ({start:.1f} s)" if start else ""),
                max(night.gaps) <= POLL + 2 + start,
            ),
        ]
    return [*rows, Row("A restart in the allocation, beyond the grace period", f"{restart:.2f} s", "2 s", restart <= 2)]
