"""One task under any order of faults: no double run, no orphan and no false success.

The life cycle, the client, the job folders, the verdict and the leader's claim are the real ones. A process stops
before each call to Airflow, the scheduler or the disk, and there it may crash, or be overtaken by any other.
STATE_MACHINE_RUNS asks for a longer search.
"""

import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torchx.specs import AppState

from airflow_torchx.backends.disk_store import DiskJobStore
from airflow_torchx.client import native
from airflow_torchx.exceptions import ApplicationFailed, ClusterUnreachable
from airflow_torchx.models import verdict
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.options import Options
from airflow_torchx.models.status import ENDED
from airflow_torchx.runtime import atomic_files, leader, record
from airflow_torchx.spec.fallbacks import Fallback
from airflow_torchx.task import cleanup
from airflow_torchx.task.state import SUBMITTER_LABEL
from tests.task.model.airflow import TaskInstance
from tests.task.model.cluster import SITES, ModelCluster, ModelScheduler, Program
from tests.task.model.world import World

RUNS = int(os.environ.get("STATE_MACHINE_RUNS", "300"))
#: How far the worker gets before the event. A submission takes about 15 steps.
STEPS = st.integers(0, 24)
TIMEOUTS = st.lists(st.sampled_from(["late", "landed", "lost"]), max_size=2)
SOME_SITES = st.sets(st.sampled_from(SITES))
POLICIES = st.sampled_from([(), ApplicationFailed])


class OneTask(RuleBasedStateMachine):
    queueing = {}  # noqa: RUF012

    def __init__(self, root):
        super().__init__()
        self.world, self.patches, self.root = World(), pytest.MonkeyPatch(), root
        self.cluster, self.task = ModelCluster(self.world), None
        #: Jobs from before a clear, and those that may be run again: also from before a timeout, or lost while alive.
        self.cleared, self.given_up = set(), set()
        #: The job that the task state named when a clear deleted it.
        self.unlisted = None
        self.sound = self.lost_state = False
        for name, module in list(sys.modules.items()):
            if name.startswith("airflow_torchx.") and ".runtime." not in name and vars(module).get("time") is time:
                self.patches.setattr(module, "time", self.world)
        self.patches.setattr(tempfile, "tempdir", str(root))  # Where waiting tasks keep their turns.
        self.patches.setattr(leader, "Leader", Program)
        self.patches.setattr(leader, "atomic_files", SimpleNamespace(read=self.slow("read"), write=self.slow("write")))
        self.patches.setattr(cleanup, "BackgroundCancel", Mock(side_effect=OSError("the worker must do without")))

    def slow(self, name):
        return lambda *args, **kwargs: self.world.step() or getattr(atomic_files, name)(*args, **kwargs)

    @initialize(retries=st.integers(0, 2), deferrable=st.booleans(), timeouts=TIMEOUTS, final_errors=POLICIES)
    def define(self, retries, deferrable, timeouts, final_errors=()):
        def connect(site):
            (self.root / site / "jobs").mkdir(parents=True, exist_ok=True)
            where = Cluster("slurm", Options(outage_limit=60), index_root=str(self.root / site))
            return native.NativeClient(ModelScheduler(where, self.cluster, site))

        self.task = TaskInstance(self.world, connect, retries, deferrable, final_errors, self.queueing)
        self.cluster.timeouts = list(timeouts)

    def work(self, steps):
        self.sound = False
        self.task.schedule()
        if self.task.busy:
            self.world.advance(self.task.worker.process, steps)

    @rule(steps=STEPS, fate=st.sampled_from(["killed", "evicted", "cut off", "timed out"]))
    def the_worker_is(self, steps, fate):
        self.work(steps)
        task = self.task
        if not task.busy:
            return
        if fate == "evicted":
            task.terminate()
        elif fate == "timed out":
            self.given_up |= {job.name for job in self.cluster.jobs} | {self.named()}
            task.worker.process.signal(task.worker.process.handler or task.worker.time_out)
        else:
            task.lose_worker(dead=fate == "killed")

    @rule(steps=STEPS, dead=st.booleans())
    def airflows_scheduler_restarts(self, steps, dead):
        self.work(steps)
        if self.task.busy and self.task.state == "running":
            self.task.reset(dead=dead)

    @rule(steps=STEPS, clears=st.booleans(), deletes=st.booleans())
    def a_person_stops_the_task(self, steps, clears, deletes=False):
        self.work(steps)
        if clears:
            self.cleared |= {job.name for job in self.cluster.jobs} | {self.named()}
            self.task.clear()
            # Airflow 3.4 deletes the task state. Nothing can find a job that a cut-off worker has yet to submit.
            if deletes and all(each.process.dead or each is self.task.worker for each in self.task.tries):
                self.unlisted, self.task.stored = self.named(), None
        elif not self.task.final:
            self.task.mark_failed()

    @rule(steps=STEPS, which=st.integers(0, 2), further=st.integers(0, 5), code=st.sampled_from([None, 0, 1]))
    def a_job_moves_on(self, steps, which, further, code):
        self.work(steps)
        if job := self.pick(which, lambda job: job.state not in ENDED):
            job.exit_code = code if job.exit_code is None else job.exit_code
            for _ in range(1 + further):
                self.move(job)

    @rule(steps=STEPS, which=st.integers(0, 2), fate=st.sampled_from(["preempted", "cancelled", "crashed", "requeued"]))
    def a_job_is(self, steps, which, fate):
        self.work(steps)
        if fate in ("preempted", "cancelled"):
            if job := self.pick(which, lambda job: job.state in (AppState.PENDING, AppState.RUNNING)):
                job.signal(fate)
        elif job := self.pick(which, lambda job: job.state == AppState.RUNNING):
            job.lose_node(requeue=fate == "requeued")

    @rule(steps=STEPS, which=st.integers(0, 2))
    def the_scheduler_forgets_a_job(self, steps, which):
        self.work(steps)
        if job := self.pick(which, lambda job: job.running or job.state in (AppState.PENDING, *ENDED)):
            job.forgotten = True
            if job.running:
                self.given_up.add(job.name)
            elif job.state == AppState.PENDING:
                job.signal("lost")

    @rule(steps=STEPS, down=st.sampled_from([None, "scheduler", "disk"]), timeouts=TIMEOUTS)
    def the_weather_changes(self, steps, down, timeouts):
        self.work(steps)
        self.cluster.down, self.cluster.timeouts = down, list(timeouts)

    @rule(seconds=st.sampled_from([1, 10, 50, 120]))
    def time_passes(self, seconds):
        self.work(0)
        self.world.pass_time(seconds)

    def pick(self, which, suits):
        jobs = [job for job in reversed(self.cluster.jobs) if suits(job)]
        return jobs[which % len(jobs)] if jobs else None

    def move(self, job):
        if job.state is None:
            job.become(AppState.PENDING)
        elif job.state == AppState.PENDING:
            job.start()
        elif job.state == AppState.RUNNING:
            self.world.advance(job.process, 1)

    def named(self):
        """The job that the task state names."""
        if not self.task.stored:
            return self.unlisted
        job = self.task.stored["job"]
        return job and job["handle"].rpartition("/")[2]

    @invariant()
    def the_promises_hold(self):
        task, jobs = self.task, self.cluster.jobs
        ran, running = [job for job in jobs if job.ran], [job for job in jobs if job.running]
        queued = Counter(job.name for job in jobs if not (job.late or job.forgotten))
        assert len({job.name for job in ran}) == len(ran), "double run: two jobs of one key"
        assert len(running) <= 1, "double run: two jobs at once"
        assert max(queued.values(), default=0) <= 1, "double submission: the key's job was there to be found"
        for job in ran[:-1]:
            finished = job.succeeded and job.state == AppState.SUCCEEDED
            finished |= bool(task.final_errors) and job.failed and job.scheduler_state.is_plain_failure
            assert not finished or job.name in self.cleared | self.given_up, "double run: the work was done already"
        assert all(job.name == self.named() for job in running), "orphan: the task state does not name a running job"
        if task.state == "success":
            earned = [job for job in ran if job.succeeded and job.name not in self.cleared]
            assert any(task.reported.endswith(job.name) for job in earned), "false success"
        self.sound = True

    def teardown(self):
        try:
            if self.sound:
                self.calm_down()
        finally:
            self.world.end()
            self.patches.undo()

    def calm_down(self):
        """With no more faults the task must end, and leave nothing running unless it could not act."""
        task, cluster = self.task, self.cluster
        cluster.down, cluster.timeouts, cluster.full = None, [], set()
        for _ in range(30):
            if task.final and not task.busy:
                break
            self.let_jobs_run(exit_code=None if task.final else 0)
        assert task.final, "the task hangs"
        for _ in range(3):
            self.let_jobs_run(exit_code=None)
        excused = task.unattended or (cluster.failed_to_answer and any("Did not see" in line for line in task.log))
        excused |= self.lost_state and task.stored is None  # Its last try ended before it had rebuilt a lost state.
        assert excused or not any(job.running for job in cluster.jobs), "orphan: a job outlives its task"

    def let_jobs_run(self, exit_code):
        self.task.schedule()
        for job in self.cluster.jobs:
            if job.running and job.exit_code is None and job.name == self.named():
                job.exit_code = exit_code
            if job.state or (self.task.final and not self.task.busy):  # A late submission lands at the worst time.
                self.move(job)
        self.world.pass_time(15)
        self.the_promises_hold()


class OneTaskWithFallbacks(OneTask):
    """Its clusters have limits and go down one by one. It falls back on another queue, and then on another cluster."""

    queueing = {"queue_timeout": 30, "fallbacks": (Fallback(cfg={"partition": "other"}), Fallback("there"))}  # noqa: RUF012

    @rule(steps=STEPS, full=SOME_SITES)
    def the_limits_change(self, steps, full):
        self.work(steps)
        self.cluster.full = full

    @rule(steps=STEPS, down=st.sampled_from(["scheduler", "disk"]), struck=SOME_SITES)
    def some_clusters_are_down(self, steps, down, struck):
        self.work(steps)
        self.cluster.down, self.cluster.struck = down, struck

    @rule(steps=st.integers(0, 12), further=st.none() | st.integers(0, 5))
    def the_deadline_comes(self, steps, further):
        """The job may start at any step of its withdrawal."""
        self.work(24)
        if (job := self.task.stored and self.task.stored["job"]) and job["since"] is not None:
            self.world.pass_time(max(0, job["since"] + 29.99 - self.world.now))
        if further is None:
            self.work(steps)
        else:
            self.a_job_moves_on(steps, 0, further, None)

    @rule(steps=STEPS)
    def the_task_state_is_lost_with_the_worker(self, steps):
        self.work(steps)
        task = self.task
        if task.busy and task.state == "running" and sum(not each.process.dead for each in task.tries) == 1:
            task.lose_worker(dead=True)
            self.unlisted, task.stored, self.lost_state = self.named(), None, True

    @invariant()
    def a_run_that_has_started_stays(self):
        ran = [job for job in self.cluster.jobs if job.ran]
        attempts = self.task.stored["attempts"] if self.task.stored else ()
        withdrawn = {each["handle"].rpartition("/")[2] for each in attempts if each["kind"] == "queue_timeout"}
        assert not withdrawn & {job.name for job in ran}, "a withdrawn job ran"
        sites = {(lineage_of(job), job.site) for job in ran}
        assert len(sites) == len(dict(sites)), "the run left its checkpoints"


def lineage_of(job):
    labels = json.loads(atomic_files.read(job.folder.manifest))["labels"]
    return json.loads(labels[SUBMITTER_LABEL])["lineage"]


def search(root, runs, machine=OneTask, **more):
    limits = settings(max_examples=runs, stateful_step_count=12, report_multiple_bugs=False, **more)
    run_state_machine_as_test(lambda: machine(root), settings=limits)


def test_no_order_of_faults_breaks_a_promise(tmp_path):
    search(tmp_path, RUNS)


def test_no_order_of_faults_limits_and_fallbacks_breaks_a_promise(tmp_path):
    search(tmp_path, RUNS, OneTaskWithFallbacks)


@contextmanager
def with_fallbacks(root, retries=0, deferrable=False):
    machine = OneTaskWithFallbacks(root)
    try:
        machine.define(retries=retries, deferrable=deferrable, timeouts=[])
        yield machine
        machine.a_run_that_has_started_stays()
        machine.the_promises_hold()
    finally:
        machine.teardown()
    machine.a_run_that_has_started_stays()


def start_during_the_withdrawal(root, steps):
    with with_fallbacks(root) as machine:
        machine.time_passes(1)
        machine.the_deadline_comes(steps, further=5)
    return machine


def test_a_job_that_starts_as_it_is_withdrawn_is_either_kept_or_runs_nothing(tmp_path):
    machines = [start_during_the_withdrawal(tmp_path, steps) for steps in range(16)]
    assert {machine.task.state for machine in machines} == {"success"}
    assert {tuple(job.ran for job in machine.cluster.jobs) for machine in machines} == {(True,), (False, True)}


@pytest.mark.parametrize("steps", range(0, 40, 2))
def test_a_worker_that_dies_as_it_withdraws_a_job_leaves_the_retry_to_go_on(tmp_path, steps):
    with with_fallbacks(tmp_path, retries=1) as machine:
        machine.time_passes(1)
        machine.the_deadline_comes(steps, further=None)
        machine.the_worker_is(steps=0, fate="killed")
    assert (machine.task.state, sum(job.ran for job in machine.cluster.jobs)) == ("success", 1)


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_resubmit_waits_at_a_limit_and_spends_no_try(tmp_path, deferrable):
    with with_fallbacks(tmp_path, deferrable=deferrable) as machine:
        machine.task.queueing = {}
        machine.time_passes(1)
        machine.a_job_moves_on(steps=0, which=0, further=5, code=None)
        machine.the_limits_change(steps=0, full={"here"})
        machine.a_job_is(steps=0, which=0, fate="crashed")
        machine.time_passes(600)
        assert machine.task.stored["job"]["refused"] == "too many jobs"
    assert (machine.task.state, [job.ran for job in machine.cluster.jobs]) == ("success", [True, True])


@pytest.mark.parametrize("deferrable", [False, True])
@pytest.mark.parametrize("has_deadline", [False, True])
def test_a_job_that_a_person_cancels_while_it_waits_for_room_goes_nowhere(tmp_path, deferrable, has_deadline):
    with with_fallbacks(tmp_path, retries=1, deferrable=deferrable) as machine:
        if not has_deadline:
            machine.task.queueing = {}
        machine.the_limits_change(steps=0, full={"here"})
        machine.time_passes(1)
        atomic_files.write(f"{tmp_path}/here/jobs/{machine.named()}/withdrawn", record.CANCELLED.encode())
        machine.time_passes(120)
    assert (machine.task.state, len(machine.task.tries), machine.cluster.jobs) == ("failed", 1, [])


def test_a_retry_goes_to_a_fallback_after_a_try_that_reached_no_cluster(tmp_path, monkeypatch):
    with with_fallbacks(tmp_path, retries=1) as machine:
        machine.some_clusters_are_down(steps=0, down="scheduler", struck=set(SITES))
        machine.time_passes(200)
        assert machine.task.state == "up_for_retry"
        monkeypatch.setattr(DiskJobStore, "latest_job", Mock(side_effect=ClusterUnreachable("its login node is down")))
        machine.some_clusters_are_down(steps=0, down="scheduler", struck={"here"})
        machine.time_passes(75)
        assert [job.site for job in machine.cluster.jobs] == ["there"]


def lose_the_state_of_a_job_on_the_last_fallback(root, down=False):
    with with_fallbacks(root, retries=1) as machine:
        machine.the_limits_change(steps=0, full={"here"})
        machine.time_passes(70)
        machine.a_job_moves_on(steps=0, which=0, further=5, code=None)
        machine.the_limits_change(steps=0, full=set())
        machine.the_task_state_is_lost_with_the_worker(steps=0)
        if down:
            machine.some_clusters_are_down(steps=0, down="disk", struck={"there"})
        machine.time_passes(200)
    return machine


@pytest.mark.parametrize(("down", "state"), [(False, "success"), (True, "failed")])
def test_a_lost_task_state_is_looked_for_on_every_cluster(tmp_path, down, state):
    machine = lose_the_state_of_a_job_on_the_last_fallback(tmp_path, down)
    assert (machine.task.state, [job.site for job in machine.cluster.jobs]) == (state, ["there"])


def test_a_submission_that_lands_after_its_task_has_failed_runs_nothing(tmp_path):
    machine = OneTask(tmp_path)
    try:
        machine.define(retries=0, deferrable=False, timeouts=["late"])
        machine.time_passes(10)
        machine.a_job_is(steps=0, which=0, fate="cancelled")
        machine.the_promises_hold()
    finally:
        machine.teardown()
    assert [(job.late, job.ran) for job in machine.cluster.jobs] == [(True, False), (False, False)]


@pytest.mark.parametrize("steps", range(12))
def test_a_failure_that_is_not_to_be_retried_is_not_run_again_whenever_the_worker_dies(tmp_path, steps):
    machine = OneTask(tmp_path)
    try:
        machine.define(retries=2, deferrable=False, timeouts=[], final_errors=ApplicationFailed)
        machine.time_passes(1)
        machine.a_job_moves_on(steps=0, which=0, further=9, code=1)
        machine.the_worker_is(steps=steps, fate="killed")
        machine.the_promises_hold()
    finally:
        machine.teardown()
    assert (machine.task.state, len(machine.cluster.jobs)) == ("failed", 1)


@pytest.mark.parametrize("dead", [True, False])
def test_a_last_try_that_airflow_resets_leaves_its_job_to_the_next(tmp_path, dead):
    machine = OneTask(tmp_path)
    try:
        machine.define(retries=0, deferrable=False, timeouts=[])
        machine.time_passes(1)
        machine.a_job_moves_on(steps=0, which=0, further=5, code=None)
        machine.airflows_scheduler_restarts(steps=0, dead=dead)
        machine.time_passes(120)
        machine.the_promises_hold()
    finally:
        machine.teardown()
    assert (machine.task.state, len(machine.cluster.jobs)) == ("success", 1)


def test_a_last_try_that_times_out_before_it_has_read_its_state_cancels_the_job(tmp_path):
    machine = OneTask(tmp_path)
    try:
        machine.define(retries=1, deferrable=False, timeouts=[])
        machine.time_passes(1)
        machine.the_worker_is(steps=0, fate="killed")
        machine.the_worker_is(steps=0, fate="timed out")
        machine.the_promises_hold()
    finally:
        machine.teardown()
    assert (machine.task.state, [job.state for job in machine.cluster.jobs]) == ("failed", [AppState.CANCELLED])


@pytest.mark.parametrize("steps", range(6))
def test_a_kill_is_not_lost_in_an_outage_while_an_old_job_is_being_cancelled(tmp_path, steps):
    machine = OneTask(tmp_path)
    try:
        machine.define(retries=0, deferrable=False, timeouts=[])
        machine.time_passes(1)
        machine.a_person_stops_the_task(steps=0, clears=True)
        machine.time_passes(1)
        machine.the_weather_changes(steps=steps, down="scheduler", timeouts=[])
        machine.a_person_stops_the_task(steps=0, clears=False)
        machine.time_passes(1)
        machine.the_promises_hold()
    finally:
        machine.teardown()
    assert len(machine.cluster.jobs) == 1


def no_claim(patch):
    write = atomic_files.write
    patch.setattr(
        atomic_files,
        "write",
        lambda path, data, replace=True: write(path, data, replace=replace or path.endswith("claim")),
    )


def no_look_up(patch):
    patch.setattr(native.NativeClient, "_find_submitted", lambda self, app_id: verdict.Observation())


def no_withdrawal(patch):
    patch.setattr(DiskJobStore, "withdraw", lambda self, app_id, why: None)


def gone_is_done(patch):
    def judge(handle, seen):
        status, confirm_for = verdict.judge(handle, seen)
        is_lost = status.error and status.error["kind"] == "lost"
        return (replace(status, state=AppState.SUCCEEDED, error=None) if is_lost else status), confirm_for

    patch.setattr(native, "judge", judge)


@pytest.mark.parametrize(
    ("flaw", "harm"),
    [
        (no_claim, "double run"),
        (no_look_up, "double submission"),
        (no_withdrawal, "orphan|double run"),
        (gone_is_done, "false success"),
    ],
)
def test_the_search_finds_the_harm_when_a_safeguard_is_taken_out(flaw, harm, monkeypatch, tmp_path):
    flaw(monkeypatch)
    with pytest.raises(AssertionError, match=harm):
        search(tmp_path, 5000, phases=[Phase.generate])


def test_a_withdrawn_job_runs_when_its_start_is_not_barred(monkeypatch, tmp_path):
    monkeypatch.setattr(DiskJobStore, "bar_start", lambda self, app_id: True)
    with pytest.raises(AssertionError, match="a withdrawn job ran"):
        [start_during_the_withdrawal(tmp_path, steps) for steps in range(16)]
