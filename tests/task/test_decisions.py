"""The life-cycle table, without Airflow or a cluster."""

import pytest
from torchx.specs import AppState

from airflow_torchx import Recovery
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.status import JobStatus
from airflow_torchx.models.verdict import Observation, judge
from airflow_torchx.runtime.record import failure
from airflow_torchx.task import decisions
from airflow_torchx.task.decisions import Step
from airflow_torchx.task.state import ClusterRef, SubmittedJob, TaskState, TryInfo, decode, encode

HERE = ClusterRef(conn_id="gpu", scheduler="slurm", cfg={})
HANDLE = "slurm://airflow/train-tx0123456789abcdef0123"


def try_info(try_number, max_tries, retries, clears=0):
    return TryInfo(try_number=try_number, max_tries=max_tries, retries=retries, clears=clears)


def task_state(**changes):
    job = SubmittedJob(key="train/1", cluster=HERE, lineage="old", try_number=1, handle=HANDLE, submitted=True)
    return TaskState(try_info=try_info(1, 2, 2), started=100, lineage="old", job=job.updated(**changes))


def failed(kind):
    return JobStatus(HANDLE, AppState.FAILED, error=failure(kind, "why"))


@pytest.mark.parametrize(
    ("before", "now", "cleared"),
    [
        pytest.param(try_info(1, 2, 2), try_info(2, 2, 2), False, id="retry"),
        pytest.param(try_info(1, 2, 2), try_info(3, 2, 2), False, id="retry after a try that never started"),
        pytest.param(try_info(1, 2, 2), try_info(2, 2, 2, clears=1), False, id="retry while another task was cleared"),
        pytest.param(try_info(1, 2, 2), try_info(2, 2, 5), False, id="retry under a new DAG version"),
        pytest.param(try_info(1, 2, 2), try_info(2, 3, 2), True, id="clear"),
        pytest.param(try_info(1, 0, 0), try_info(2, 0, 0), False, id="another try after the scheduler's restart"),
        pytest.param(
            try_info(1, 0, 0), try_info(2, 0, 0, clears=1), True, id="clear of a last try whose worker was dead"
        ),
        pytest.param(try_info(1, 2, 2), try_info(2, 2, 1, clears=1), True, id="clear with one retry fewer"),
        pytest.param(
            try_info(1, 2, 2).updated(trace="a"),
            try_info(2, 2, 2, clears=1).updated(trace="b"),
            True,
            id="clear of a dead worker's try",
        ),
        pytest.param(
            try_info(1, 0, 0).updated(trace="a"),
            try_info(2, 0, 0, clears=1).updated(trace="a"),
            False,
            id="restart and another's clear",
        ),
    ],
)
def test_a_clear_is_told_from_a_retry(before, now, cleared):
    assert decisions.was_cleared(before, now) is cleared


def test_a_try_that_comes_back_to_a_worker_keeps_its_deadline():
    assert decisions.begin(task_state(), try_info(1, 2, 2), 500, "new") == task_state()


def test_a_retry_keeps_the_lineage_and_adopts_with_a_deadline_of_its_own():
    retried = decisions.begin(task_state(), try_info(2, 2, 2), 500, "new")
    assert (retried.lineage, retried.started, decisions.next_step(retried, HERE)) == ("old", 500, Step.ADOPT)


@pytest.mark.parametrize("ending", [None, "SUCCEEDED", "FAILED"])
def test_after_a_clear_no_try_adopts_the_old_job(ending):
    cleared = decisions.begin(task_state(end_state=ending, final=ending == "FAILED"), try_info(2, 3, 2), 500, "new")
    retried = decisions.begin(cleared, try_info(3, 3, 2), 600, "newer")
    assert cleared.lineage == retried.lineage == "new"
    assert decisions.next_step(cleared, HERE) == decisions.next_step(retried, HERE) == Step.CANCEL_PREVIOUS
    assert decisions.after_end(retried, failed("cancelled")).attempts == ()


@pytest.mark.parametrize(
    ("job", "cluster", "step"),
    [
        ({"submitted": False}, HERE, Step.FINISH_SUBMITTING),
        ({"submitted": False}, HERE.updated(conn_id="other"), Step.CANCEL_PREVIOUS),
        ({}, HERE.updated(conn_id="other"), Step.ADOPT),
        ({"marked_for_cancel": True}, HERE, Step.CANCEL_PREVIOUS),
        ({"end_state": "FAILED"}, HERE, Step.CANCEL_PREVIOUS),
        ({"end_state": "FAILED", "final": True}, HERE, Step.ADOPT),
        ({"end_state": "SUCCEEDED", "marked_for_cancel": True}, HERE, Step.ADOPT),
    ],
)
def test_a_job_is_adopted_or_cancelled(job, cluster, step):
    assert decisions.next_step(task_state(**job), cluster) == step


def test_an_ending_counts_once_and_each_try_has_its_own_budget():
    recovery = Recovery(preempted=1)
    once = decisions.after_end(decisions.after_end(task_state(), failed("preempted")), failed("preempted"))
    twice = decisions.after_end(once.updated(job=task_state().job), failed("preempted"))
    retried = decisions.begin(twice, try_info(2, 2, 2), 500, "new")
    thrice = decisions.after_end(retried.updated(job=task_state().job), failed("preempted"))
    assert [decisions.wants_resubmit(each, recovery) for each in (once, twice, thrice)] == [True, False, True]
    assert len(thrice.attempts) == 3


@pytest.mark.parametrize(
    ("states", "on_purpose"),
    [(("running", "up_for_retry", "deferred", "queued"), False), (("failed", "success", "restarting", None), True)],
)
def test_a_persons_kill_is_told_from_an_eviction_or_a_hand_over(states, on_purpose):
    assert {decisions.killed_on_purpose(state) for state in states} == {on_purpose}


@pytest.mark.parametrize(
    ("state", "handed_back", "on_purpose"),
    [("queued", False, True), ("queued", True, False), ("deferred", False, False), ("failed", True, True)],
)
def test_a_trigger_tells_a_clear_from_another_triggerers_giving_up(state, handed_back, on_purpose):
    assert decisions.trigger_killed_on_purpose(state, handed_back=handed_back) is on_purpose


@pytest.mark.parametrize(
    ("status", "with_a_trigger", "without"),
    [
        (None, True, True),
        (JobStatus(HANDLE, AppState.RUNNING), True, True),
        (JobStatus(HANDLE, AppState.CANCELLED, error=failure("cancelled", "why")), True, False),
        (failed("lost"), True, False),
        (failed("application"), False, False),
        (JobStatus(HANDLE, AppState.SUCCEEDED), False, False),
    ],
)
def test_past_the_deadline_a_job_keeps_its_outcome_unless_a_trigger_may_have_caused_it(status, with_a_trigger, without):
    assert decisions.ran_out_of_time(status, trigger_cancels=True) is with_a_trigger
    assert decisions.ran_out_of_time(status, trigger_cancels=False) is without


@pytest.mark.parametrize(("cancel_at", "timed_out"), [(130.0, True), (None, False)])
def test_a_retry_takes_a_lost_job_for_a_timeout_only_if_a_trigger_was_to_cancel_it(cancel_at, timed_out):
    assert decisions.cancelled_at_deadline(task_state().updated(cancel_at=cancel_at), failed("lost")) is timed_out


@pytest.mark.parametrize("error", [None, failure("application", "why")])
def test_an_ending_waits_for_its_result_or_traceback_while_the_disk_is_away(error):
    away = judge(HANDLE, Observation(fault="the job's folder cannot be read")).status
    assert decisions.with_confirmed_end(away, AppState.FAILED if error else AppState.SUCCEEDED, error) == away


def test_a_triggers_verdict_outlasts_doubt_but_not_a_requeue():
    error = failure("time_limit", "why")
    doubted, requeued = JobStatus(HANDLE, AppState.UNKNOWN), JobStatus(HANDLE, AppState.PENDING)
    assert decisions.with_confirmed_end(doubted, AppState.FAILED, error).error == error
    assert decisions.with_confirmed_end(failed("lost"), AppState.FAILED, error).error == error
    assert decisions.with_confirmed_end(requeued, AppState.FAILED, error) == requeued
    assert decisions.with_confirmed_end(doubted, AppState.SUCCEEDED, None) == doubted


def test_a_task_state_of_version_1_stays_readable():
    stored = {
        "version": 1,
        "turn": {"try_number": 1, "max_tries": 2, "retries": 2, "clears": 0},
        "started": 100.0,
        "lineage": "old",
        "job": {
            "key": "train/1",
            "place": {"conn_id": "gpu", "scheduler": "slurm", "cfg": {}},
            "lineage": "old",
            "try_number": 1,
            "handle": HANDLE,
            "scheduler_id": None,
            "submitted": True,
            "condemned": False,
            "ending": None,
        },
        "attempts": [],
        "inherited": 0,
        "cursor": None,
    }
    assert decode(stored) == decode(encode(task_state())) == task_state()


@pytest.mark.parametrize("stored", ["text", {"version": 2}, {"version": 1, "job": []}])
def test_a_task_state_that_cannot_be_read_is_never_taken_for_none(stored):
    with pytest.raises(TorchXError, match="cannot be read"):
        decode(stored)


@pytest.mark.parametrize(("kind", "count"), [("queue_timeout", 1), ("preempted", 0)])
def test_a_withdrawn_job_does_not_break_a_row_of_jobs_without_progress(kind, count):
    state = task_state().updated(jobs_without_progress=1)
    assert decisions.after_end(state, failed(kind)).jobs_without_progress == count


@pytest.mark.parametrize(("kind", "first"), [("out_of_memory", 2), ("preempted", 0)])
def test_a_resubmit_starts_at_the_tasks_own_cluster_unless_it_is_for_more_memory(kind, first):
    assert decisions.first_fallback(decisions.after_end(task_state(fallback=2), failed(kind))) == first
