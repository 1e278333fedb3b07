"""A task runs no second job when its state is lost, a person cancels its job, or the job is out of sight."""

from dataclasses import replace

import pytest
from torchx.specs import AppState

from airflow_torchx.client.job import Job
from airflow_torchx.exceptions import ApplicationFailed, ClusterUnreachable, JobOnAnotherHost
from airflow_torchx.models.cluster import Endpoint
from airflow_torchx.runtime import remote_ops
from airflow_torchx.task.job_manager import JobManager
from tests.labs import wait_until
from tests.task.memory import MemoryTask, finish


@pytest.fixture
def task(tmp_path):
    return MemoryTask(tmp_path)


@pytest.fixture
def job(task):
    """The running job of the task's first try, whose worker is gone."""
    task.next_try("exec sleep 300")
    job = Job(task.cluster, task.handle)
    wait_until(task.marks.exists)
    yield job
    job.cancel()


def test_a_retry_without_a_state_adopts_the_job_and_lists_no_other(task, job, monkeypatch):
    lineage, task.stored = task.stored["lineage"], None
    monkeypatch.delattr(remote_ops, "list_jobs")
    manager = task.next_try()
    assert (task.handle, manager.state.lineage, job.status().state) == (job.handle, lineage, AppState.RUNNING)


def test_a_retry_without_a_state_collects_the_latest_jobs_success(task):
    finish(task.next_try("exit 3"))
    finish(task.next_try())
    task.stored = None
    assert finish(task.next_try("exit 4")).state == AppState.SUCCEEDED
    assert task.marks.read_text() == "run\n" * 2


@pytest.mark.parametrize(("final_errors", "state", "runs"), [((), "SUCCEEDED", 2), (ApplicationFailed, "FAILED", 1)])
def test_a_retry_without_a_state_replaces_a_failed_job_if_that_failure_is_retried(task, final_errors, state, runs):
    task.final_errors = final_errors
    finish(task.next_try("exit 3"))
    task.stored = None
    assert finish(task.next_try()).state.name == state
    assert (task.marks.read_text(), len(task.stored["attempts"])) == ("run\n" * runs, runs)


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_clear_ends_the_old_job_before_it_submits_a_new_one(task, job, keeps_state):
    lineage, task.stored = task.stored["lineage"], task.stored if keeps_state else None
    task.clear()
    manager = task.next_try()
    assert job.status().state == AppState.CANCELLED
    assert finish(manager).state == AppState.SUCCEEDED
    assert manager.state.lineage != lineage


def test_a_try_that_cannot_look_leaves_the_looking_to_the_next(task, job, monkeypatch):
    task.stored = None
    with monkeypatch.context() as patch:
        patch.setattr(task.cluster, "latest_job", lambda identity: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            task.next_try()
    task.next_try()
    assert task.handle == job.handle


@pytest.mark.parametrize(("identity", "clears"), [("train/2", 1), ("train/1", 0)])
def test_the_job_of_another_airflow_is_neither_adopted_nor_cancelled(job, tmp_path, identity, clears):
    other = MemoryTask(tmp_path)
    other.identity, other.try_info = identity, other.try_info.updated(try_number=1, clears=clears, trace="other")
    assert finish(other.next_try()).state == AppState.SUCCEEDED
    assert job.status().state == AppState.RUNNING


@pytest.mark.parametrize("keeps_state", [True, False])
def test_after_a_persons_cancel_only_a_clear_runs_the_program_again(task, job, keeps_state):
    job.cancel()
    task.stored = task.stored if keeps_state else None
    assert [finish(task.next_try()).state for _ in range(2)] == [AppState.CANCELLED] * 2
    assert task.marks.read_text() == "run\n"
    task.clear()
    assert finish(task.next_try()).state == AppState.SUCCEEDED


def test_a_persons_cancel_is_not_taken_for_a_timeout_by_a_retry_that_comes_late(task, job):
    job.cancel()
    task.try_info = task.try_info.updated(try_number=2)
    manager = JobManager(task)
    manager.handle_previous_timeout(0, TimeoutError())
    assert finish(task.next_try()).state == AppState.CANCELLED
    assert task.marks.read_text() == "run\n"


def test_a_connection_that_now_names_another_cluster_gets_no_second_job(task, job, tmp_path):
    task.cluster = MemoryTask(tmp_path / "elsewhere").cluster
    task.cluster.manifests()  # Its transport is made while it has no host, so nothing is dialled.
    task.cluster.cluster = replace(task.cluster.cluster, endpoint=Endpoint("renamed"))
    with pytest.raises(ClusterUnreachable, match="now names another host"):
        finish(task.next_try())
    assert task.marks.read_text() == "run\n"


def test_an_ssh_command_that_now_leads_to_another_cluster_gets_no_second_job(task, tmp_path):
    def reached_by(client, command):
        client.manifests()  # Its transport is made while it has no command, so nothing is dialled.
        client.cluster = replace(client.cluster, endpoint=Endpoint(extra={"ssh_command": command}))
        return client

    first = reached_by(task.cluster, "ssh first")
    task.next_try("exec sleep 300")
    try:
        task.cluster = reached_by(MemoryTask(tmp_path / "elsewhere").cluster, "ssh second")
        with pytest.raises(ClusterUnreachable, match="now names another host"):
            finish(task.next_try())
    finally:
        Job(first, task.handle).cancel()


@pytest.mark.parametrize("cleared", [True, False])
def test_a_local_job_on_another_host_is_neither_lost_nor_replaced(task, job, tmp_path, cleared):
    task.stored["job"]["host"] = "worker-2"
    task.cluster = MemoryTask(tmp_path / "another disk").cluster
    if cleared:
        task.clear()
    with pytest.raises(JobOnAnotherHost, match="worker-2"):
        finish(task.next_try())
    assert (task.stored["job"]["handle"], task.marks.read_text()) == (job.handle, "run\n")
