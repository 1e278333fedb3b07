"""Many tasks through real Airflow and real Slurm while things break, for us and for stock TorchX in a PythonOperator.

The seed gives each task its job and its faults, the same for both: sbatch times out before it queues, after, or lands
late; the worker gets SIGKILL inside sbatch, or at a random moment. The triggerer is killed now and then, and the
controller is stopped for a while. The workers see the job folders through a cache of 60 s. Their disk is full
for a while, and nodes are unplugged for 45 s each. A quarter of the jobs have a second replica on another node, a tenth
fail, and a few run until their task's `execution_timeout`. Stock TorchX writes its logs to another disk.

Ours also gets a sweep for every 20 tasks, with the same faults. One of its items fails once, so that it is retried; any
other second run of an item is a duplicate.

It gets as many tasks with a `queue_timeout` and a fallback on another connection, partition and job root. The first job
of each may start just before or just after its deadline, or never.

All is counted from the marks that the jobs leave. A duplicate is any second run, an orphan a job that runs after all
tasks have ended, and a line is lost if no try's log has it or says that output was lost. A task that hangs has a wrong
outcome. CHAOS_TASKS and CHAOS_SEED choose another run.
"""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

from benchmarks.stack import Stack, start_stack
from benchmarks.table import Row
from tests.labs import wait_until
from tests.labs.services import FINAL

HARMS = ("duplicates", "orphans", "wrong outcomes", "log lines lost in silence")
SBATCH_FAULTS = ("never", "queued", "late", "killed")
TIMEOUT, OUTAGE, FULL_DISK, LINK_CUT, FOR_EVER = 30, 20, 15, 45, 100_000
QUEUE_TIMEOUT = 10
#: Seconds in which no task changes its state, after which those that have not ended count as hung.
STANDSTILL = 300
OURS_ONLY = ("sweep", "fail_over")
_JOBS_LINE = r"line ([\d.]+);"
_LOSS_NOTICE = r"output (was|were) lost"


class Case(NamedTuple):
    name: str
    seconds: int
    code: int
    replicas: int
    sbatch_fault: str | None
    #: Seconds from the task's start until its worker is killed: then, or as soon as it has one again.
    kill_after: float | None
    #: How many items it has, if it is a sweep.
    items: int = 0
    #: Seconds for which Slurm holds its first job back, if it has a fallback.
    held_for: int = 0


#: The cases of each mapped task, by its id.
Plan = dict[str, list[Case]]


def make_plan(tasks: int, seed: int) -> Plan:
    """Deal each fault to a fixed share of the tasks, so that the smallest run has them all."""
    random = Random(seed)

    def deal(share: float, cards: tuple[object, ...]) -> list:
        hand = [*cards] * max(1, round(tasks * share / len(cards)))
        return random.sample(hand + [None] * (tasks - len(hand)), tasks)

    plan: Plan = defaultdict(list)
    hands = deal(0.1, (1,)), deal(0.2, SBATCH_FAULTS), deal(0.15, (True, True)), deal(0.25, (2, 2))
    for number, (code, sbatch_fault, killed, replicas) in enumerate(zip(*hands, strict=True)):
        endless = number < max(2, tasks // 20)
        group = ("endless_" if endless else "") + ("deferred" if number % 2 else "blocking")
        seconds = FOR_EVER if endless else random.randrange(7)
        kill_after = killed and random.uniform(0, 8)
        plan[group].append(Case(f"task{number:04}", seconds, code or 0, replicas or 1, sbatch_fault, kill_after))
    for number in range(max(2, tasks // 20)):
        fault, kill_after = random.choice(SBATCH_FAULTS), random.uniform(0, 8)
        case = Case(f"task{tasks + 5000 + number:04}", 0, 0, 2, fault, kill_after, items=12)
        plan["sweep_deferred" if number % 2 else "sweep_blocking"].append(case)
    for number in range(max(2, tasks // 20)):
        fault, kill_after = random.choice((*SBATCH_FAULTS, None)), QUEUE_TIMEOUT + random.uniform(-1, 2)
        held_for = QUEUE_TIMEOUT + random.randrange(-2, 2) if number % 3 else FOR_EVER
        case = Case(f"task{tasks + 7000 + number:04}", 2, 0, 1, fault, kill_after, held_for=held_for)
        plan["fail_over_deferred" if number % 2 else "fail_over_blocking"].append(case)
    return plan


class Trial:
    """One rival's DAG run, with the plan's faults."""

    def __init__(self, stack: Stack, plan: Plan, rival: str) -> None:
        self._airflow, self._slurm, self._rival = stack.airflow, stack.slurm, rival
        self._marks, self._faults = stack.folder / rival, stack.folder / f"{rival}-faults"
        self._sbatch = f"FAULTS={self._faults}\n{(stack.folder / 'chaos_sbatch.sh').read_text()}"
        plan = {group: cases for group, cases in plan.items() if rival == "ours" or not group.startswith(OURS_ONLY)}
        self._cases = {(group, index): case for group, cases in plan.items() for index, case in enumerate(cases)}
        self._kill_at: dict[str, float] = {}
        self._states: dict[tuple[str, int], str | None] = {}
        self._changed_at = time.monotonic()
        self._over = False
        #: The faults that did strike.
        self.struck: Counter[str] = Counter()

    def run(self) -> dict[str, list[str]]:
        """Return each harm's victims."""
        self._marks.mkdir()
        self._faults.mkdir()
        for case in self._cases.values():
            (self._marks / case.name).touch()
            if case.sbatch_fault:
                (self._faults / case.name).write_text(case.sbatch_fault)
        with self._slurm.wrapped("sbatch", self._sbatch), ThreadPoolExecutor() as pool:
            self._airflow.trigger(self._rival)
            faults = self._kill_triggerers, self._stop_controller, self._fill_disk, self._cut_links
            outages = [pool.submit(fault) for fault in faults]
            try:
                wait_until(self._kill_workers, "the tasks to end", timeout=600 + 6 * len(self._cases), interval=0.5)
            finally:
                self._over = True
            for outage in outages:
                outage.result()
        spoilt = [case for case in self._cases.values() if case.sbatch_fault]
        self.struck["sbatch faults"] = sum(not (self._faults / case.name).exists() for case in spoilt)
        harms = self._count()
        with suppress(TimeoutError):  # After a cut link, Slurm can list a job as COMPLETING for good.
            self._slurm.cancel_all()
        return harms

    def story(self, name: str) -> str:
        """Tell what became of one task: its jobs' starts and ends, and what its workers and triggers logged."""
        (group, index), case = next(each for each in self._cases.items() if each[1].name == name)
        marks = [line for line in (self._marks / name).read_text().splitlines() if not line.startswith("printed")]
        lines = []
        for log in self._logs(group, index):
            *whole, _ = log.read_text().split("\n")  # A killed worker may have left half a line.
            for entry in map(json.loads, whole):
                errors = [f"{each['exc_type']}: {each['exc_value']}" for each in entry.get("error_detail") or []]
                if not re.search(_JOBS_LINE, entry["event"]):
                    lines.append(" ".join([entry.get("timestamp", ""), log.name, entry["event"], *errors]))
        return "\n".join([f"{case} ended as {self._states[group, index]}: {marks}", *sorted(lines)])

    def _kill_workers(self) -> bool:
        """Kill those that are due, and tell whether all tasks have ended or hang."""
        query = "select task_id, map_index, state, pid from task_instance where dag_id = %s and map_index >= 0"
        rows = self._airflow.sql(query, self._rival)
        states = {(group, index): state for group, index, state, _ in rows}
        if states != self._states:
            self._states, self._changed_at = states, time.monotonic()
        for group, index, state, pid in rows:
            case = self._cases[group, index]
            if state != "running":
                continue
            waiting = self._faults / f"{case.name}.waiting"
            if waiting.exists():
                self._kill(pid)
                waiting.unlink()
            elif case.kill_after and self._kill_at.setdefault(case.name, time.time() + case.kill_after) <= time.time():
                self._kill(pid)
                self._kill_at[case.name] = float("inf")
        hang = time.monotonic() > self._changed_at + STANDSTILL
        return hang or sum(state in FINAL for state in self._states.values()) == len(self._cases)

    def _kill(self, pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            worker = psutil.Process(pid)
            if self._airflow.process("scheduler") in worker.parents():
                worker.kill()
                self.struck["workers killed"] += 1

    def _kill_triggerers(self) -> None:
        kills = 1 + len(self._cases) // 60
        for number in range(kills):
            self._wait_for_progress(number / kills)
            wait_until(lambda: self._over or self._triggerer_has_work(), timeout=3600, interval=1)
            if not self._over:
                self._airflow.restart("triggerer", "KILL")
                self.struck["triggerers killed"] += 1

    def _triggerer_has_work(self) -> bool:
        query = "select 1 from trigger t join job j on j.id = t.triggerer_id where j.start_date > to_timestamp(%s)"
        return bool(self._airflow.sql(query, self._airflow.process("triggerer").create_time()))

    def _stop_controller(self) -> None:
        self._wait_for_progress(0.5)
        with self._slurm.stopped("controller"):
            time.sleep(OUTAGE)
        self.struck["controller outages"] += 1

    def _fill_disk(self) -> None:
        self._wait_for_progress(0.25)
        with self._slurm.disk_full():
            time.sleep(FULL_DISK)
        self.struck["full disks"] += 1

    def _cut_links(self) -> None:
        cuts = 1 + len(self._cases) // 100
        for number in range(cuts):
            self._wait_for_progress((number + 0.35) / cuts)
            with self._slurm.unplugged(("n2", "n1")[number % 2]):
                time.sleep(LINK_CUT)
            self.struck["links cut"] += 1

    def _wait_for_progress(self, share: float) -> None:
        def reached() -> bool:
            return sum(bool(marks.stat().st_size) for marks in self._marks.iterdir()) >= share * len(self._cases)

        wait_until(lambda: self._over or reached(), timeout=3600, interval=1)

    def _count(self) -> dict[str, list[str]]:
        live = set(self._slurm.queue())
        # A job that is still in the queue is an orphan too, if it then runs the program.
        ended_in_time = {path.name: path.read_text().count("end ") for path in self._marks.iterdir()}
        # A submission that landed after its key was withdrawn may be one that Slurm was told to hold back for a day.
        for job_id in self._slurm.queue("--states=PENDING"):
            self.struck["jobs left pending"] += 1
            self._slurm.run("scontrol", "update", f"JobId={job_id}", "StartTime=now", check=False)
        with suppress(TimeoutError):
            wait_until(lambda: not self._slurm.queue("--states=PENDING"), timeout=STANDSTILL, interval=1)
        harms: dict[str, list[str]] = {harm: [] for harm in HARMS}
        harms["orphans"] += [name.partition("-")[0] for name in self._slurm.queue("--states=PENDING", fields="%j")]
        for (group, index), case in self._cases.items():
            marks = [line.split() for line in (self._marks / case.name).read_text().splitlines()]
            running: set[str] = set()
            runs: Counter[str] = Counter()
            ends = 0
            for what, where in marks:
                job_id, _, item = where.partition(".")
                if what == "start":
                    harms["duplicates"] += [case.name] * (runs[item] > (item == "0" and case.items > 0))
                    running.add(job_id)
                    runs[item] += 1
                elif what == "end" and (ends := ends + 1) <= ended_in_time[case.name]:
                    running.discard(job_id)
            harms["orphans"] += [case.name] * len(running & live)
            state = self._states[group, index]
            if case.seconds == FOR_EVER:
                is_right = state == "failed"
            else:
                is_right = len(runs) == (case.items or 1) and state == ("failed" if case.code else "success")
            harms["wrong outcomes"] += [case.name] * (not is_right)
            printed = {where for what, where in marks if what == "printed"}
            logged = "".join(log.read_text() for log in self._logs(group, index))
            self.struck["fail-overs"] += "Going to fallback" in logged
            if not re.search(_LOSS_NOTICE, logged):
                harms["log lines lost in silence"] += [case.name] * len(printed - set(re.findall(_JOBS_LINE, logged)))
        return harms

    def _logs(self, group: str, index: int) -> Iterator[Path]:
        return self._airflow.state.glob(f"logs/dag_id={self._rival}/*/task_id={group}/map_index={index}/*")


@contextmanager
def stack_for(plan: Plan) -> Iterator[Stack]:
    groups = {group: [case._asdict() for case in cases] for group, cases in plan.items()}
    # Slurm's default. With less, a busy machine kills a cancelled job before its last lines are written.
    with start_stack(conf="KillWait=30", network=True, cache_s=60, disk_mb=64) as stack:
        cfg = {"job_root": str(stack.slurm.jobs / "other"), "partition": "scavenge"}
        stack.airflow.add_connection("other", {"conn_type": "torchx", "extra": {"scheduler": "slurm", "cfg": cfg}})
        settings = {"timeout": TIMEOUT, "queue_timeout": QUEUE_TIMEOUT, "ours_only": OURS_ONLY}
        stack.add_dags("chaos", {"folder": str(stack.folder), "groups": groups, **settings})
        yield stack


def measure() -> list[Row]:
    tasks, seed = int(os.environ.get("CHAOS_TASKS", "200")), int(os.environ.get("CHAOS_SEED", "1"))
    plan, harms = make_plan(tasks, seed), {}
    with stack_for(plan) as stack:
        for rival in "ours", "stock":
            trial, started = Trial(stack, plan, rival), time.monotonic()
            harms[rival] = trial.run()
            victims = {harm: sorted(set(names)) for harm, names in harms[rival].items() if names}
            print(f"{rival}: {time.monotonic() - started:.0f} s, {dict(trial.struck)}, {victims}", file=sys.stderr)
    return [
        Row(
            f"Chaos run of {tasks} tasks: {harm}",
            f"{len(harms['ours'][harm])} (stock TorchX: {len(harms['stock'][harm])})",
            "0",
            not harms["ours"][harm],
        )
        for harm in HARMS
    ]
