"""A job that does not succeed says why, and leaves nothing running."""

from dataclasses import replace

import pytest
from torchx.specs import AppState, RetryPolicy

from airflow_torchx.hooks import TorchXHook


def test_the_error_names_the_replica_that_raised_and_its_peer_is_stopped(cluster, marks):
    pushed = cluster.run(cluster.role("fail_in_replica_1", marks, num_replicas=2)).to_dict()
    error = pushed["error"]
    assert (pushed["state"], error["kind"], error["message"]) == ("FAILED", "application", "ValueError: bad batch")
    assert (error["role"], error["replica"], error["exit_code"]) == ("worker", 1, 1)
    assert error["host"] == pushed["replicas"][1]["host"] is not None
    assert "in fail_in_replica_1" in error["traceback"]
    assert next(iter(pushed["logs"])) == "worker/1"
    assert marks["terminated.0"]
    assert not marks.survivors


def test_a_missing_program_is_named(cluster):
    status = cluster.run(replace(cluster.role(), entrypoint="no-such-trainer"))
    assert status.state == AppState.FAILED
    assert "no-such-trainer" in status.error["message"]


def test_a_result_that_is_not_json_fails_the_job(cluster, marks):
    status = cluster.run(cluster.role("succeed", marks, "{'loss': 1}"))
    assert (status.state, status.result) == (AppState.FAILED, None)
    assert "not JSON" in status.error["message"]


def test_a_failing_setup_fails_the_job_before_its_program_runs(cluster, marks):
    status = cluster.run(cluster.role("succeed", marks), hook=TorchXHook("conformance", cfg={"setup": "(exit 5)"}))
    assert (status.state, status.error["exit_code"], marks["runs"]) == (AppState.FAILED, 5, 0)


def test_cancel_asks_first_and_leaves_no_survivor(cluster, marks):
    job = cluster.submit(cluster.role("hold", marks, num_replicas=2))
    marks.wait_for("holding", 2)
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.1)
    assert marks.survivors
    cluster.hook.job(job.handle).cancel()
    status = job.wait(timeout=300)
    assert (status.state, status.error["kind"]) == (AppState.CANCELLED, "cancelled")
    assert marks["terminated.0"]
    assert marks["terminated.1"]
    assert not marks.survivors


def test_a_job_cancelled_at_once_ends_as_cancelled(cluster, marks):
    job = cluster.submit(cluster.role("hold", marks))
    cluster.hook.get_runner().cancel(job.handle)
    assert job.wait(timeout=300).state == AppState.CANCELLED


@pytest.mark.parametrize(("policy", "runs_of_peer"), [("APPLICATION", 3), ("REPLICA", 1)])
def test_restarts_follow_the_policy_and_keep_every_log(cluster, marks, policy, runs_of_peer):
    restarts = {"max_retries": 2, "retry_policy": RetryPolicy[policy], "env": {"POLICY": policy}}
    pushed = cluster.run(cluster.role("fail_at_first", marks, 2, num_replicas=2, **restarts)).to_dict()
    assert pushed["state"] == "SUCCEEDED"
    assert (marks["runs.0"], marks["runs.1"]) == (runs_of_peer, 3)
    assert [line for line in pushed["logs"]["worker/1"].splitlines() if "run " in line] == ["run 1", "run 2", "run 3"]
    assert len(list(marks.folder.glob("checkpoints.*"))) == 1


def test_spent_restarts_end_with_the_programs_exit_code(cluster, marks):
    role = cluster.role("fail_at_first", marks, 9, num_replicas=2, max_retries=1, env={"POLICY": "APPLICATION"})
    status = cluster.run(role)
    assert (status.state, status.error["replica"], status.error["exit_code"]) == (AppState.FAILED, 1, 3)
    assert marks["runs.1"] == 2


@pytest.mark.slow
def test_the_time_limit_ends_the_job_under_its_own_kind(cluster, marks):
    status = cluster.run(cluster.role("hold", marks), hook=TorchXHook("conformance", cfg={"time": "00:00:03"}))
    assert (status.state, status.error["kind"]) == (AppState.FAILED, "time_limit")
    assert not marks["holding"] or not marks.survivors
