"""What the released version stored still opens, whole. `released/` holds what it wrote for one deferred task."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from airflow.sdk.module_loading import import_string

from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.runtime import record
from airflow_torchx.task import state
from airflow_torchx.task.state import Outcome

RELEASED = Path(__file__).with_name("released")
APP_ID = "train-tx96764e3c740f41fbc741"
HANDLE = f"local://airflow/{APP_ID}"


def sample(name):
    return json.loads((RELEASED / name).read_text())


def holds(document, stored):
    """Tell whether a document has every stored key and value. It may have more keys."""
    if isinstance(stored, dict):
        return all(key in document and holds(document[key], value) for key, value in stored.items())
    return document == stored


@pytest.fixture
def hook(tmp_path):
    shutil.copytree(RELEASED / "jobs", tmp_path / "jobs")
    return TorchXHook(scheduler="local", cfg={"job_root": str(tmp_path)})


@pytest.mark.parametrize("name", ["manifest.json", "plan.json", "status.json"])
def test_a_job_folders_file_is_read_whole(name):
    path = f"jobs/{APP_ID}/{name}"
    assert holds(record.decode((RELEASED / path).read_text()), sample(path))


def test_a_job_is_reported_from_its_folder(hook):
    pushed = hook.job(HANDLE).status().to_dict()
    assert (pushed["state"], pushed["result"], pushed["scheduler_id"]) == ("SUCCEEDED", {"loss": 0.25}, "14793")
    assert pushed["logs"] == {"worker/0": "step 1\nstep 2", "worker/1": "step 1\nstep 2"}
    assert pushed["checkpoint_dir"] == "/srv/jobs/tasks/train-txeaef50ba8019e535a8d1/checkpoints"


def test_a_key_leads_to_the_job_that_it_had(hook):
    assert hook.submit(entrypoint="false", key=sample("ledger.json")["job"]["key"]).handle == HANDLE
    assert hook.job(HANDLE).status().result == {"loss": 0.25}


def test_a_task_state_is_read_whole():
    assert holds(state.encode(state.decode(sample("ledger.json"))), sample("ledger.json"))


def test_a_log_cursor_leaves_out_the_lines_that_were_shown(hook):
    (update,) = follow(hook.client, Watch(APP_ID, sample("cursor.json")))
    assert update.lines == ["[worker/0] step 2", "[worker/1] step 2", "The job is SUCCEEDED"]


def test_a_triggers_arguments_lead_to_the_jobs_end(hook):
    stored = sample("trigger.json")
    stored["kwargs"]["place"]["cfg"] = hook.cfg
    trigger = import_string(stored["classpath"])(**stored["kwargs"])
    assert holds(dict(zip(stored, trigger.serialize(), strict=True)), stored)

    async def first_event():
        return (await anext(trigger.run())).payload

    assert holds(asyncio.run(first_event()), {"why": "ended", "state": "SUCCEEDED"})


def test_a_triggers_event_is_read_whole():
    assert holds(Outcome.model_validate(sample("event.json")).model_dump(mode="json"), sample("event.json"))
