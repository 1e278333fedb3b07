"""A real triggerer that watches 1,000 jobs on real Slurm: ten that run, and the rest in the queue with the files
of running ones. After the idle time, all log a line and the ten 300 KB each, at once. Then the ten end in turn.

To defer so many tasks through workers would take a quarter of an hour. So one task defers in the usual way, Airflow's
scheduler is stopped, and that task's rows (task instance, trigger, cursor) are copied in the database, each copy with
the handle of another real job. The triggerer cannot tell them from the first. TRIGGERER_JOBS sets their number.
"""

from __future__ import annotations

import json
import os
import time
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO
from uuid import uuid4

import psutil

from airflow_torchx.models.handle import new_key
from benchmarks.running import give_files
from benchmarks.stack import Stack, start_stack
from benchmarks.table import Row
from tests.bare import client, role, spec
from tests.labs import wait_until
from tests.labs.services import AirflowLab

#: The operator's default, which polls reach once a job has not changed for four times as long.
POLL = 10
RUNNING, IDLE_SECONDS, FLOOD_LINES = 10, 30, 3000
BLOCKED = "async thread was blocked"
COPY = "insert into {0} select (jsonb_populate_record(t, changes)).* from {0} t, jsonb_array_elements(%s) changes"


class Usage(NamedTuple):
    memory: int
    #: CPU seconds of Airflow's supervisor, and of the process that runs the triggers together with its commands.
    supervisor: float
    runner: float


def usage(airflow: AirflowLab) -> Usage:
    supervisor = airflow.process("triggerer")
    runners = supervisor.children()
    memory = sum(process.memory_full_info().pss for process in (supervisor, *runners))
    return Usage(memory, cpu_seconds(supervisor), sum(map(cpu_seconds, runners)))


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:4])


def submit(stack: Stack, pipes: list[Path], queued: int) -> list[str]:
    """Return the handles of a job for each pipe, which runs until that is closed, and of the queued ones."""
    root = str(stack.slurm.jobs)
    now, later = client("slurm", job_root=root), client("slurm", job_root=root, sbatch_args=["--begin=now+1days"])
    jobs = [(now, role("cat", pipe)) for pipe in pipes] + [(later, role("true"))] * queued
    with stack.slurm.activated():
        app_ids = [cluster.start(spec(program), new_key("bench")).app_id for cluster, program in jobs]
        give_files(later.statuses(app_ids[len(pipes) :]).values())
    return list(map(now.handle, app_ids))


def copy_task(airflow: AirflowLab, handles: list[str]) -> None:
    """Give the one deferred task a copy for each handle. Its place in `handles` is its map index."""
    ((first, kwargs),) = airflow.sql("select id, kwargs from trigger")
    original = json.loads(kwargs)["handle"]
    triggers, tasks, cursors = [], [], []
    for index, handle in enumerate(handles):
        triggers.append({"id": first + 1 + index, "kwargs": kwargs.replace(original, handle), "triggerer_id": None})
        tasks.append({"id": str(uuid4()), "map_index": index, "trigger_id": first + 1 + index})
        cursors.append({"map_index": index})
    copies = f"{COPY.format('trigger')}; {COPY.format('task_instance')}; {COPY.format('xcom')} where key = %s"
    airflow.sql(copies, json.dumps(triggers), json.dumps(tasks), json.dumps(cursors), "_torchx_cursor")


def trigger_logs(airflow: AirflowLab, folder: str = "**") -> list[str]:
    return [log.read_text() for log in airflow.state.glob(f"logs/dag_id=waiting/*/*/{folder}/*.trigger.*")]


def event_time(airflow: AirflowLab, index: int) -> float | None:
    """Airflow may close a trigger's log before it has the event. Then the task's waking counts, which comes later."""
    woken = airflow.sql("select scheduled_dttm from task_instance where map_index = %s and state = 'scheduled'", index)
    if not woken:
        return None
    lines = "".join(trigger_logs(airflow, f"map_index={index}")).splitlines(keepends=True)
    fired = [json.loads(line)["timestamp"] for line in lines if "Trigger fired event" in line and line.endswith("\n")]
    return (datetime.fromisoformat(fired[0].replace("Z", "+00:00")) if fired else woken[0][0]).timestamp()


def flood(stack: Stack, pipes: list[TextIO]) -> None:
    """Have the jobs print, and wait until their tasks' logs have every line."""
    airflow, logs = stack.airflow, list(stack.folder.glob("root/jobs/*/replicas/*/combined.log"))
    for log in logs:
        log.write_text("awake\n")
    for pipe in pipes:
        print(*(f"flood {number:093}" for number in range(FLOOD_LINES)), sep="\n", file=pipe, flush=True)
    for index in range(len(pipes)):
        read = partial(trigger_logs, airflow, f"map_index={index}")
        wait_until(
            lambda read=read: "".join(read()).count("flood 0") == FLOOD_LINES, "the flood", timeout=300, interval=1
        )
    wait_until(lambda: "".join(trigger_logs(airflow)).count("] awake") == len(logs), "a line of each job", interval=1)


def longest_wait_for_an_event(airflow: AirflowLab, pipes: list[TextIO]) -> float:
    """End the running jobs' programs one by one, spread over a poll."""
    ends = []
    for pipe in pipes:
        pipe.close()
        ends.append(time.time())
        time.sleep(POLL / len(pipes))
    return max(wait_until(lambda n=n: event_time(airflow, n), "an event") - end for n, end in enumerate(ends))


def measure() -> list[Row]:
    count = int(os.environ.get("TRIGGERER_JOBS", "1000"))
    with start_stack() as stack:
        airflow, pipes = stack.airflow, [stack.folder / f"pipe{n}" for n in range(RUNNING)]
        for pipe in pipes:
            os.mkfifo(pipe)
        stack.add_dags("triggerer", {})
        task = airflow.trigger("waiting")["job"]
        handles = submit(stack, pipes, count - 1 - RUNNING)
        task.wait("deferred")
        wait_until(lambda: "starting" in "".join(trigger_logs(airflow)), "the first trigger", timeout=600)
        airflow.stop("scheduler")
        airflow.stop("dag-processor")
        time.sleep(POLL)
        # A triggerer loads Airflow's API for its first request, and does not beat until then.
        beats = "select 1 from job where job_type = 'TriggererJob' and latest_heartbeat > to_timestamp(%s)"
        wait_until(partial(airflow.sql, beats, time.time()), "the triggerer's next heartbeat")
        alone, log = usage(airflow), airflow.state / "run/triggerer.log"

        copy_task(airflow, handles)
        wait_until(lambda: len(trigger_logs(airflow)) == count, "all triggers", timeout=900, interval=5)
        time.sleep(4 * POLL)
        before = usage(airflow)
        time.sleep(IDLE_SECONDS)
        after = usage(airflow)
        assert airflow.sql("select count(*) from task_instance where state = 'deferred'") == [(count,)]
        writers = [pipe.open("w") for pipe in pipes]
        flood(stack, writers)
        delay = longest_wait_for_an_event(airflow, writers)
        warnings = "".join([log.read_text(), *trigger_logs(airflow)]).count(BLOCKED)

    each = (after.memory - alone.memory) / (count - 1) / 1000
    runner, supervisor = (
        (after.runner - before.runner) / IDLE_SECONDS,
        (after.supervisor - before.supervisor) / IDLE_SECONDS,
    )
    shares = f"{runner + supervisor:.1%} (the triggers and squeue {runner:.1%}, Airflow's supervisor {supervisor:.1%})"
    what = f"A triggerer with {count:,} deferred jobs"
    return [
        Row(f"{what}: memory for each", f"{each:.0f} KB", "at most 100 KB", each <= 100),
        Row(f'{what}: "{BLOCKED}" warnings, from its start', f"{warnings}", "0", not warnings),
        Row(f"{what}: share of a core when idle", shares, "under 10%", runner + supervisor < 0.1),
        Row(
            "A program ends, to its trigger's event",
            f"at most {delay:.1f} s",
            f"one poll ({POLL} s) plus 1 s",
            delay <= POLL + 1,
        ),
    ]
