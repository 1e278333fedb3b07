"""What a job used still counts after its task is cleared or marked."""

from unittest.mock import Mock

import pytest

from airflow_torchx.client.job import Job
from airflow_torchx.task import cleanup
from tests.labs import wait_until
from tests.task.memory import Crash, MemoryTask


def test_jobs_from_before_a_clear_are_kept_for_the_report_and_counted_once(tmp_path):
    task = MemoryTask(tmp_path)
    first = task.next_try("exit 1")
    first.record_end(first.watch())
    second = task.next_try("sleep 600")
    wait_until(lambda: second.poll_once().runs, "the second job to start")
    task.clear()
    third = task.next_try()
    third.record_end(third.watch())

    assert [each["state"] for each in task.stored["cleared"]] == ["FAILED", "CANCELLED"]
    assert all(each["usage"]["run_seconds"] is not None for each in task.stored["cleared"])
    assert [each["state"] for each in task.counted] == ["FAILED", "CANCELLED", "SUCCEEDED"]
    assert third.outputs(0)["usage"] == task.counted[-1]["usage"]


def test_a_marked_task_tells_the_report_of_its_job_before_sigkill_can_come(tmp_path, monkeypatch):
    task, pushed = MemoryTask(tmp_path), []
    task.owns_job, task.push_last_job = True, pushed.append
    jobs = task.next_try("sleep 600")
    wait_until(lambda: jobs.poll_once().runs, "the job to start")
    monkeypatch.setattr(cleanup, "BackgroundCancel", Mock(return_value=Mock(state="success")))
    monkeypatch.setattr(jobs, "cancel", Mock(side_effect=Crash))
    with pytest.raises(Crash):
        cleanup.Cleanup(task, jobs).after_kill()
    Job(task.cluster, task.handle).cancel()
    assert [(each["handle"], each["usage"]["run_seconds"] is not None) for each in pushed] == [(task.handle, True)]
