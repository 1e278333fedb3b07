"""`airflow torchx report` on SQLite, for 10,000 task instances of 200 tasks. Every fifth has two jobs. The report is
timed in a process that has loaded Airflow, as the API server has, and as a whole command, beside one that finds no
jobs. Medians of 5.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from unittest.mock import patch

from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from airflow_torchx.report import build_report, parse_since
from benchmarks.table import Row
from benchmarks.timing import medians
from tests.labs.dagtest import migrated_database
from tests.usage.stored import attempt, state, store

TASK_INSTANCES = 10_000


def states() -> dict[tuple[str, str, int], object]:
    def jobs(n: int) -> list:
        return [attempt(f"{n}-first", "preempted", f"n{n % 64}")] * (n % 5 == 0) + [attempt(n, days_ago=n % 7)]

    return {(f"dag_{n % 20}", f"task_{n % 200}", n): state(*jobs(n)) for n in range(TASK_INSTANCES)}


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        url = f"sqlite:///{shutil.copy(migrated_database(), folder)}"
        engine = create_engine(url)
        store(engine, states())
        env = {**os.environ, "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url}
        run = partial(subprocess.run, env=env, check=True, capture_output=True)
        command = [sys.executable, "-m", "airflow", "torchx", "report"]
        with patch("airflow_torchx._compat.stored_jobs.create_session", lambda scoped: Session(engine)):
            assert build_report(parse_since("7d"))["total"]["runs"] == TASK_INSTANCES
            actions = {
                "report": lambda: build_report(parse_since("7d")),
                "command": lambda: run(command),
                "empty": lambda: run([*command, "--since=2999-01-01"]),
            }
            took = medians(actions, 5)
    whole = f"{took['command'] - took['empty']:.2f} s; {took['command']:.1f} s in all"
    return [
        Row("The report on 10,000 task instances", f"{took['report']:.2f} s", "under 2 s", took["report"] < 2),
        Row("The command, beyond Airflow's start", whole, "under 2 s", took["command"] - took["empty"] < 2),
    ]
