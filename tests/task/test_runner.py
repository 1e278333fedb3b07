"""`TaskRunner` on the local scheduler, where the connection or the trigger lets a task down."""

import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from airflow_torchx.client.job import Job
from airflow_torchx.exceptions import ApplicationFailed, ClusterUnreachable
from airflow_torchx.models.staging import Output
from airflow_torchx.spec.implicit_local import ConnectionNotFound
from airflow_torchx.task.interface import Timeout
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.task.sigterm import KillSwitch
from tests.task.memory import CLUSTER, MemoryTask


class WholeTask(MemoryTask):
    """It has the rest of the `Task` protocol."""

    owns_job, suspensions, timeout_error, conn_id = True, (), TimeoutError, None
    kill_switch = KillSwitch()
    push_outputs = cancel_alarm = take_cursor = triggerer_can_follow = staticmethod(lambda *_, **__: None)

    def find_cluster(self, *, has_job, fallback):
        return CLUSTER.updated(conn_id=self.conn_id), self.cluster

    def to_airflow_error(self, error, *, has_job):
        return error

    def run(self, command="true", event=None):
        if event is None:
            self.try_info = self.try_info.updated(try_number=self.try_info.try_number + 1)
        return TaskRunner(self, event).run(lambda cluster, fallback: self.spec(command))


@pytest.fixture
def task(tmp_path):
    return WholeTask(tmp_path)


def test_a_retry_that_names_a_scheduler_does_not_move_to_the_worker_while_the_connection_is_missing(task):
    task.conn_id = "torchx_default"
    with pytest.raises(ApplicationFailed):
        task.run("exit 3")
    task.conn_id = None
    with pytest.raises(ConnectionNotFound, match="clear the task"):
        task.run()
    assert task.marks.read_text() == "run\n"
    task.clear()
    assert task.run()["state"] == "SUCCEEDED"


def test_a_deferred_task_that_has_lost_its_state_and_its_connection_does_not_move_to_the_worker(task):
    task.cluster.cluster = replace(task.cluster.cluster, is_implicitly_local=True)
    with pytest.raises(ConnectionNotFound):
        task.run(event={})
    assert not task.marks.exists()


UNREACHABLE = {"why": "unreachable", "cursor": {}, "problem": "the token has expired"}


def test_a_worker_that_reaches_the_cluster_goes_on_after_its_trigger_could_not(task):
    task.next_try()
    assert task.run(event=UNREACHABLE)["state"] == "SUCCEEDED"
    assert task.marks.read_text() == "run\n"


def test_a_worker_does_not_wait_out_an_outage_again_after_its_trigger(task, monkeypatch):
    task.next_try()
    Job(task.cluster, task.handle).wait()
    monkeypatch.setattr(task.cluster, "statuses", Mock(side_effect=ClusterUnreachable("down")))
    with pytest.raises(ClusterUnreachable, match="the token has expired"):
        task.run(event=UNREACHABLE)
    assert task.cluster.statuses.call_count == 1


def test_the_queue_timeout_starts_after_the_inputs_are_sent(task, monkeypatch):
    start, sent_at = task.cluster.start, []
    monkeypatch.setattr(task.cluster, "start", lambda *args: (start(*args), sent_at.append(time.time()))[0])
    assert task.next_try().job.since >= sent_at[0]


def test_a_copy_after_a_deferral_has_only_the_time_that_the_try_has_left(task, monkeypatch):
    task.next_try()
    Job(task.cluster, task.handle).wait()
    task.settings = task.settings._replace(timeout=Timeout(3600, TimeoutError()), outputs={"model": Output("/m/")})
    task.shorten_alarm, later = Mock(), time.time() + 3000
    monkeypatch.setattr("airflow_torchx.task.runner.time", Mock(time=lambda: later))
    monkeypatch.setattr("airflow_torchx.task.runner.copy_outputs", lambda *_: task.shorten_alarm.call_args.args)
    (seconds_for_the_copy,) = task.run(event=UNREACHABLE)["outputs"]
    assert 0 < seconds_for_the_copy <= 600


@pytest.mark.parametrize(("waits", "counted"), [(True, 1), (False, 0)])
def test_a_clear_does_not_count_a_job_that_was_left_to_a_sensor(task, waits, counted):
    task.settings = task.settings._replace(wait_for_completion=waits)
    task.next_try()
    Job(task.cluster, task.handle).wait()
    task.clear()
    task.next_try()
    assert len(task.counted) == counted
