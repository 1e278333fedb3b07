"""The life cycle's steps without Airflow: on the local scheduler, with the task's store in memory."""

import time
from contextlib import nullcontext

import pytest
from torchx.specs import AppState

from airflow_torchx import Recovery
from airflow_torchx.client.job import Job
from airflow_torchx.exceptions import ApplicationFailed, ClusterUnreachable, Preempted
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import failure
from airflow_torchx.task.job_manager import JobManager
from airflow_torchx.task.sigterm import Killed, KillSwitch
from tests.labs import wait_until
from tests.task.memory import Crash, MemoryTask, finish


@pytest.fixture
def task(tmp_path):
    return MemoryTask(tmp_path)


@pytest.mark.parametrize("saves", range(3))
def test_a_crash_at_any_save_runs_the_program_once(task, saves):
    task.saves_left = saves
    with pytest.raises(Crash):
        finish(task.next_try())
    assert finish(task.next_try()).state == AppState.SUCCEEDED
    assert task.marks.read_text() == "run\n"


@pytest.mark.parametrize(("final_errors", "runs"), [(ApplicationFailed, 1), (Preempted, 2)])
def test_a_retry_runs_a_failed_job_again_only_if_the_policy_would_have_asked_for_it(task, final_errors, runs):
    task.final_errors = final_errors
    assert [finish(task.next_try("exit 3")).error["exit_code"] for _ in range(2)] == [3, 3]
    assert task.marks.read_text() == "run\n" * runs
    assert len(task.stored["attempts"]) == runs


def cancelled(manager, job):
    job.cancel()


def still_deferred(manager, job):
    """The trigger's cancel may be on its way."""
    manager.save_cursor(cancel_at=0)


def resumed_late(manager, job):
    manager.save_cursor(cancel_at=0)
    manager.resume(None)


def resumed_in_time(manager, job):
    manager.save_cursor(cancel_at=time.time() + 3600)
    manager.resume(None)


def left_running(manager, job):
    pass


def retry(task, limit):
    task.try_info = task.try_info.updated(try_number=2)
    manager = JobManager(task)
    manager.handle_previous_timeout(limit, TimeoutError())
    return manager


@pytest.mark.parametrize(
    ("fate", "limit", "timed_out"),
    [
        (cancelled, 0, False),
        (still_deferred, 0, True),
        (resumed_late, 0, True),
        (resumed_in_time, 0, False),
        (left_running, 0, False),
        (cancelled, 3600, False),
        (still_deferred, 3600, False),
    ],
)
def test_a_retry_takes_over_a_timeout_only_if_a_trigger_was_to_cancel_the_job(task, fate, limit, timed_out):
    first = task.next_try("exec sleep 300")
    job = Job(task.cluster, task.handle)
    wait_until(task.marks.exists)
    try:
        fate(first, job)
        task.final_errors = TimeoutError
        with pytest.raises(TimeoutError) if timed_out else nullcontext():
            retry(task, limit)
        task.final_errors = ()
        assert retry(task, limit).job.marked_for_cancel is timed_out
    finally:
        job.cancel()


def test_a_retry_collects_a_job_that_ended_while_its_task_was_deferred_however_late_it_comes(task):
    task.final_errors = TimeoutError
    first = task.next_try()
    first.save_cursor(cancel_at=0)
    Job(task.cluster, task.handle).wait()
    assert not retry(task, limit=0).job.marked_for_cancel
    assert finish(task.next_try()).state == AppState.SUCCEEDED
    assert task.marks.read_text() == "run\n"


def test_a_job_that_a_dying_try_marked_for_cancel_is_replaced(task):
    first = task.next_try("exec sleep 300")
    first.mark_for_cancel()
    second = task.next_try()
    assert finish(second).state == AppState.SUCCEEDED
    assert [attempt["state"] for attempt in second.state.attempts] == ["CANCELLED", "SUCCEEDED"]


LAST_WORDS = "[worker/0] last words"


def talking(task):
    manager = task.next_try("echo last words; exec sleep 300")
    job = Job(task.cluster, task.handle)
    wait_until(lambda: list(job.logs()))
    return manager, job


@pytest.mark.parametrize("sees_the_end", [True, False])
def test_a_try_that_gives_up_shows_the_log_even_as_the_scheduler_goes_down(task, monkeypatch, sees_the_end):
    manager, job = talking(task)
    statuses, answers = task.cluster.statuses, sees_the_end

    def until_the_outage(app_ids):
        nonlocal answers
        if not answers:
            raise ClusterUnreachable("the controller is down")
        found = statuses(app_ids)
        answers = not found[app_ids[0]].ended
        return found

    with monkeypatch.context() as patch:
        patch.setattr(task.cluster, "statuses", until_the_outage)
        manager.cancel("the task has run out of time", timeout=120 if sees_the_end else 0.1)
    job.cancel()
    assert task.lines.count(LAST_WORDS) == 1
    assert manager.may_be_running is not sees_the_end


def test_a_retry_shows_the_log_of_the_job_that_it_replaces_if_no_try_saw_that_end(task):
    talking(task)[0].mark_for_cancel()
    assert finish(task.next_try()).state == AppState.SUCCEEDED
    assert task.lines.count(LAST_WORDS) == 1


def test_a_retry_does_not_show_a_log_again_that_was_shown_to_its_end(task):
    manager, _ = talking(task)
    manager.cancel("the task has run out of time")
    assert finish(task.next_try()).state == AppState.SUCCEEDED
    assert task.lines.count(LAST_WORDS) == 1


def test_no_line_is_lost_to_a_signal_that_comes_while_lines_are_being_shown(task, monkeypatch):
    manager = task.next_try("seq 100; exec sleep 300")
    wait_until(lambda: len(list(Job(task.cluster, task.handle).logs())) == 100)

    def log(line):
        if line == "[worker/0] 10":
            raise Killed
        task.lines.append(line)

    with monkeypatch.context() as patch:
        patch.setattr(manager, "_log", log)
        with pytest.raises(Killed):
            manager.watch()
    manager.cancel("the task was marked failed")
    assert {f"[worker/0] {number}" for number in range(1, 101)} <= set(task.lines)


def test_a_marked_job_that_succeeds_before_it_is_cancelled_is_not_run_again(task):
    task.next_try("echo last words").mark_for_cancel()
    Job(task.cluster, task.handle).wait()
    assert finish(task.next_try()).state == AppState.SUCCEEDED
    assert task.marks.read_text() == "run\n"
    assert task.lines.count(LAST_WORDS) == 1


def test_a_key_that_was_withdrawn_before_it_had_a_job_is_replaced(task):
    task.saves_left = 1
    task.cluster.start, start = lambda job, key: task.save_state(None), task.cluster.start
    with pytest.raises(Crash):
        task.next_try()
    task.cluster.start = start
    task.cluster.stop(task.stored["job"]["handle"].rpartition("/")[2])
    manager = task.next_try()
    assert finish(manager).state == AppState.SUCCEEDED
    assert len(manager.state.attempts) == 1


def test_a_retry_keeps_off_the_host_that_failed(task):
    first = task.next_try()
    first.watch()
    first.record_end(JobStatus(task.handle, AppState.FAILED, error=failure("node_failure", "down", host="n2")))
    sent, start = [], task.cluster.start
    task.cluster.start = lambda job, key: sent.append(job) or start(job, key)
    finish(task.next_try(recovery=Recovery()))
    assert [(job.avoid_hosts, job.lineage) for job in sent] == [(("n2",), first.state.lineage)]


def test_a_kill_waits_for_the_end_of_a_call_to_airflow_and_fires_once():
    switch, steps = KillSwitch(), []

    def work():
        with switch.armed():
            with switch.held():
                switch.pull()
                steps.append("answered")
            steps.append("went on")

    with pytest.raises(Killed):
        work()
    assert steps == ["answered"]
    work()
    assert steps[-1] == "went on"
