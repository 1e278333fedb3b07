"""How the scheduler's state and the job's record give a status."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchx.specs import AppState

from airflow_torchx.backends.slurm.parsing import sacct, squeue
from airflow_torchx.models.verdict import Observation, SchedulerState, judge
from airflow_torchx.runtime.record import CANCELLED, REVOKED, failure


def slurm(state):
    return next(squeue(f"7|{state}|n1|None|name"))[1] if state else None


def record(ended=True, kind=None, has_result=False):
    error = failure(kind, "why") if kind else None
    rest = {"host": "n1", "result": None, "replicas": [], "restarts": 0, "events": []}
    return {"ended": ended, "error": error, "has_result": has_result, **rest}


DONE, WITH_RESULT, RUNNING, BUG = record(), record(has_result=True), record(False), record(kind="application")


@pytest.mark.parametrize(
    ("state", "own", "withdrawn", "outcome", "unconfirmed"),
    [
        ("PENDING", None, None, "PENDING", False),
        ("SUSPENDED", RUNNING, None, "PENDING", False),
        ("A_STATE_OF_THE_FUTURE", DONE, None, "UNKNOWN", False),
        ("COMPLETING", BUG, None, "RUNNING", False),
        ("REQUEUED", record(kind="preempted"), None, "PENDING", False),
        ("COMPLETED", DONE, None, "SUCCEEDED", False),
        ("COMPLETED", DONE, CANCELLED, "SUCCEEDED", False),
        ("COMPLETED", RUNNING, None, "SUCCEEDED", True),
        ("COMPLETED", None, None, "SUCCEEDED", True),
        ("FAILED", BUG, None, "application", False),
        ("FAILED", None, None, "application", True),
        ("TIMEOUT", DONE, None, "time_limit", False),
        ("TIMEOUT", WITH_RESULT, None, "time_limit", False),
        ("PREEMPTED", WITH_RESULT, None, "preempted", True),
        ("TIMEOUT", record(kind="preempted"), None, "time_limit", False),
        ("PREEMPTED", DONE, None, "preempted", True),
        ("NODE_FAIL", RUNNING, None, "node_failure", True),
        ("NODE_FAIL", RUNNING, REVOKED, "node_failure", True),
        ("TIMEOUT", RUNNING, REVOKED, "time_limit", True),
        ("TIMEOUT", DONE, REVOKED, "time_limit", False),
        ("OUT_OF_MEMORY", BUG, None, "out_of_memory", False),
        ("CANCELLED by 0", WITH_RESULT, None, "cancelled", False),
        (None, DONE, None, "SUCCEEDED", False),
        (None, record(kind="cancelled"), None, "cancelled", False),
        (None, BUG, None, "application", False),
        (None, RUNNING, None, "lost", True),
        (None, RUNNING, REVOKED, "lost", True),
        (None, None, REVOKED, "lost", False),
        (None, None, CANCELLED, "cancelled", False),
    ],
)
def test_the_outcome(state, own, withdrawn, outcome, unconfirmed):
    status, confirm_for = judge("h", Observation(slurm(state), record=own, withdrawn=withdrawn))
    assert (status.error["kind"] if status.error else status.state.name, confirm_for > 0) == (outcome, unconfirmed)


def test_a_success_without_its_record_says_that_the_result_is_missing():
    assert "result" in judge("h", Observation(slurm("COMPLETED"), record=RUNNING)).status.reason


@pytest.mark.parametrize(("exit_code", "kind"), [(3, "application"), (137, "lost"), (None, "lost")])
def test_a_leader_that_exited_without_finishing_its_record_has_failed_and_is_not_lost(exit_code, kind):
    observed = Observation(slurm("FAILED")._replace(exit_code=exit_code), record=RUNNING)
    assert judge("h", observed).status.error["kind"] == kind


def test_a_disk_that_cannot_be_read_is_no_outcome():
    assert judge("h", Observation(slurm("COMPLETED"), fault="stale handle")).status.state == AppState.UNKNOWN


@pytest.mark.parametrize(
    ("down", "on_record", "blamed"), [(None, None, None), ("n2", None, "n2"), (None, "n3", "n3"), ("n2", "n3", "n2")]
)
def test_a_failed_host_is_the_schedulers_else_the_leaders_and_is_never_guessed(down, on_record, blamed):
    own = {**RUNNING, "error": on_record and failure("node_failure", "it is silent", host=on_record)}
    assert judge("h", Observation(slurm("NODE_FAIL")._replace(host=down), record=own)).status.error["host"] == blamed


@pytest.mark.parametrize("state", ["PREEMPTED", "TIMEOUT"])
@pytest.mark.parametrize(("message", "is_cause"), [("ValueError: bad batch", True), ("OSError: Broken pipe", False)])
def test_a_bug_stays_the_cause_when_the_scheduler_ends_the_job_during_its_grace_period(state, message, is_cause):
    error = {**failure("application", message, traceback="Traceback"), "role": "worker", "replica": 1}
    assert (judge("h", Observation(slurm(state), record={**BUG, "error": error})).status.error == error) is is_cause


def test_an_ending_from_accounting_needs_no_confirming():
    rows = [row for _, row in sacct("7|PREEMPTED|n1|0:0|a\n8|NODE_FAIL|n1|0:9|b\n9|NODE_FAIL|n1|3:0|c")]
    assert [(judge("h", Observation(row)).confirm_for, row.exit_code) for row in rows] == [(0, None), (0, 137), (0, 3)]


def test_of_two_jobs_with_one_name_the_claim_decides():
    twins = [SchedulerState("1", AppState.FAILED), SchedulerState("2", AppState.PENDING)]
    assert [Observation(claimed_by=claim).pick(twins) for claim in ("1", None, "3")] == [*twins, None]


@given(
    st.none()
    | st.builds(SchedulerState, st.just("7"), st.sampled_from(AppState), kind=st.sampled_from([None, "preempted"])),
    st.sampled_from([None, DONE, WITH_RESULT, RUNNING, BUG]),
    st.sampled_from([None, CANCELLED, REVOKED]),
)
def test_success_needs_evidence_and_no_end_comes_while_the_scheduler_has_the_job(row, own, withdrawn):
    status = judge("h", Observation(row, record=own, withdrawn=withdrawn)).status
    assert status.state != AppState.SUCCEEDED or own in (DONE, WITH_RESULT) or row.state == status.state
    assert not (status.ended and row and row.state.name not in ("SUCCEEDED", "FAILED", "CANCELLED"))
    assert (status.error is not None) == (status.state in (AppState.FAILED, AppState.CANCELLED))
