"""The lines of Python that a job's leader runs for a wave of exits, counted with a tracer, at two sizes of job.

The leader is the real one, and the supervisors are only their messages. In each wave, every replica exits once.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from unittest.mock import patch

from airflow_torchx.backends.planning import make_plan
from airflow_torchx.runtime.allocation import Allocation
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.runtime.leader import Leader
from airflow_torchx.runtime.record import JobFolder, failure
from benchmarks.table import Row
from tests.bare import cluster, role, spec

SMALL, LARGE = 200, 2000
#: For each wave, the restart policy, whether each supervisor first reports a SIGTERM, and the exit code.
WAVES = {
    "all succeed": ("APPLICATION", False, 0),
    "all fail, and restart together": ("APPLICATION", False, 1),
    "all fail, and restart one by one": ("REPLICA", False, 1),
    "all are preempted": ("APPLICATION", True, 0),
}


def lines_run(work: Callable[[], None]) -> int:
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


def cost(replicas: int, policy: str, signalled: bool, exit_code: int) -> int:
    job = spec(role("true", replicas=replicas, policy=policy, max_retries=replicas))
    with tempfile.TemporaryDirectory() as folder, patch("airflow_torchx.runtime.leader.Loop") as loop:
        loop.return_value.now = 0.0
        plan = make_plan(job, "wave", "local://airflow/wave", JobRoot(folder), cluster("local").options)
        leader = Leader(Allocation(JobFolder(folder), plan, "1"))
        for slot in range(replicas):
            leader._group.joined(slot, "host", "address", 1)
        error = failure("application", "ValueError", exit_code=exit_code) if exit_code else None
        ended = {"exit_code": exit_code, "error": error, "result": None}

        def wave() -> None:
            for slot in range(replicas):
                if signalled:
                    leader._on_message(slot, {"topic": "signalled", "signal": "SIGTERM"})
                leader._on_message(slot, {"topic": "exit", "exit": ended, "port": 1})

        lines = lines_run(wave)
    assert leader._group.restarts if exit_code else leader._group.ended
    return lines


def measure() -> list[Row]:
    rows = []
    for name, wave in WAVES.items():
        small, large = cost(SMALL, *wave), cost(LARGE, *wave)
        result = f"{large / small:.1f}x ({small:,} lines, {large:,})"
        what = f"The leader's work from {SMALL} to {LARGE:,} replicas: {name}"
        rows.append(Row(what, result, "at most 11x", large <= 11 * small))
    return rows
