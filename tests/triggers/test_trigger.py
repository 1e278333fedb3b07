"""The trigger by itself, on the local scheduler. Only Airflow's answer about the task's state is made up."""

import asyncio
import json
import threading
import time
from types import SimpleNamespace

import pytest
from torchx.specs import AppState

from airflow_torchx._compat import secrets
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.spec import ConnectionFields
from airflow_torchx.triggers import TorchXTrigger, connections
from airflow_torchx.triggers.torchx import _background

PLACE = {"conn_id": None, "scheduler": "local", "cfg": {}}


@pytest.fixture
def submit():
    jobs = []

    def start(command):
        jobs.append(TorchXHook(scheduler="local").submit(entrypoint="sh", args=["-c", command], env={"A": "a value"}))
        return jobs[-1]

    yield start
    for job in jobs:
        job.cancel()


def trigger_for(handle, **changes):
    kwargs = {"place": PLACE, "cursor": {}, "interval": 0.3, "deferred_at": time.time(), "deadline": None}
    _, stored = TorchXTrigger(handle=handle, **{**kwargs, "owns_job": True, **changes}).serialize()
    return TorchXTrigger(**json.loads(json.dumps(stored)))


async def event_of(trigger):
    return (await anext(trigger.run())).payload


def test_the_event_is_small_and_holds_neither_the_result_nor_the_environment(submit):
    job = submit("""python3 -c "print('\\"' + 'x' * 100000 + '\\"')" >"$TORCHX_RESULT_FILE"; echo "$A" """)
    event = asyncio.run(event_of(trigger_for(job.handle)))
    assert (event["version"], event["why"], event["state"]) == (1, "ended", "SUCCEEDED")
    assert len(json.dumps(event)) < 500
    assert "a value" not in json.dumps(event)


@pytest.mark.parametrize(("state", "ending"), [("failed", AppState.CANCELLED), ("deferred", AppState.RUNNING)])
def test_on_kill_is_seen_through_although_airflow_cancels_it(submit, monkeypatch, state, ending):
    job, answer = submit("exec sleep 300"), threading.Event()
    monkeypatch.setattr("airflow_torchx.triggers.torchx.state_of", lambda ti: answer.wait() and state)

    async def kill():
        trigger = trigger_for(job.handle)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(trigger.on_kill(), 0.1)
        answer.set()
        await trigger.cleanup()

    asyncio.run(kill())
    assert job.status().state == ending


def failing_once(function, error):
    """Without an error, the first call returns and does nothing."""
    calls = []

    def call(*args, **kwargs):
        calls.append(args)
        if len(calls) > 1:
            return function(*args, **kwargs)
        if error:
            raise error
        return None

    return call


@pytest.mark.parametrize("step", ["stop", "stop in silence", "connection", "state"])
def test_a_cancel_that_fails_once_is_repeated(submit, monkeypatch, step):
    job, error = submit("exec sleep 300"), None if step == "stop in silence" else RuntimeError("only this once")
    monkeypatch.setattr("airflow_torchx.client.cancel._CANCEL_AGAIN", 1)
    monkeypatch.setattr("airflow_torchx.triggers.torchx.state_of", lambda ti: "failed")
    if step == "state":
        monkeypatch.setattr("airflow_torchx.triggers.torchx.state_of", failing_once(lambda ti: "failed", error))
    elif step == "connection":
        monkeypatch.setattr(connections, "_cluster", failing_once(connections._cluster, error))
    else:
        monkeypatch.setattr(type(job._client), "stop", failing_once(type(job._client).stop, error))
    asyncio.run(trigger_for(job.handle).on_kill())
    assert job.status().state == AppState.CANCELLED


@pytest.mark.parametrize("seconds", [None, 3600])
@pytest.mark.parametrize("step", ["connection", "log"])
def test_a_timeout_that_is_not_the_deadline_cancels_nothing(submit, monkeypatch, step, seconds):
    job, error = submit("exec sleep 300"), asyncio.TimeoutError("a socket's")
    owner, name = (connections, "_cluster") if step == "connection" else (TorchXTrigger, "_log_lines")
    monkeypatch.setattr(owner, name, failing_once(getattr(owner, name), error))
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(event_of(trigger_for(job.handle, deadline=seconds and time.time() + seconds)))
    assert job.status().state == AppState.RUNNING


def test_the_deadline_cancels_the_job(submit):
    job = submit("exec sleep 300")

    async def run():
        event = await event_of(trigger_for(job.handle, deadline=time.time() + 0.5))
        await asyncio.gather(*_background)
        return event

    assert (asyncio.run(run())["why"], job.status().state) == ("deadline", AppState.CANCELLED)


def test_a_teams_connection_is_never_passed_on_in_plain_text(monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "")
    monkeypatch.setattr(secrets, "get_fernet", secrets.get_fernet.__wrapped__)
    connection = connections.encrypt_connection(ConnectionFields("gpu", password="hunter2-hunter2"))
    assert connection == ""
    with pytest.raises(TorchXError, match=r"the same \[core\] fernet_key"):
        asyncio.run(event_of(trigger_for("local://airflow/job", connection=connection)))


def test_a_triggerer_that_hands_a_task_over_keeps_its_log_from_being_emptied(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__LOGGING__BASE_LOG_FOLDER", str(tmp_path))
    monkeypatch.setattr("airflow_torchx.triggers.torchx.state_of", lambda ti: "deferred")
    folder = tmp_path / "dag_id=d/run_id=r/task_id=t"
    folder.mkdir(parents=True)
    ours, theirs = (folder / f"attempt=1.log.trigger.{number}.log" for number in (4, 5))
    ours.write_text("shown")
    theirs.write_text("live")
    trigger = trigger_for("local://airflow/job")
    trigger.task_instance = SimpleNamespace(dag_id="d", run_id="r", task_id="t", map_index=-1, try_number=1)
    asyncio.run(trigger.on_kill())
    assert not ours.exists()
    assert sorted(path.read_text() for path in folder.glob("attempt=1.log*")) == ["live", "shown"]


def test_a_deferral_by_a_newer_release_is_handed_back_to_a_worker():
    with pytest.raises(TorchXError, match="upgrade the triggerer"):
        asyncio.run(event_of(trigger_for("local://airflow/job", version=2)))
