"""A TorchX Runner gets all that the hook's own submit does."""

import json

import pytest
from torchx.specs import AppDef, AppState, Role
from torchx.version import TORCHX_IMAGE

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.hooks import TorchXHook
from tests.bare import role, shell


@pytest.fixture
def runner(monkeypatch):
    connection = {"conn_type": "torchx", "extra": {"scheduler": "local", "env": {"SITE": "lab"}}}
    monkeypatch.setenv("AIRFLOW_CONN_HERE", json.dumps(connection))
    return TorchXHook("here").get_runner()


def test_a_run_has_its_workspace_its_cfg_and_the_connections_env(runner, tmp_path):
    (tmp_path / "data").write_text("sent")
    app = AppDef("hello", [shell('echo "$(cat data) $SITE $STEP"')])
    handle = runner.run(app, "local", cfg={"setup": "export STEP=1", "exclusive": "true"}, workspace=str(tmp_path))
    assert runner.wait(handle, wait_interval=0.2).state == AppState.SUCCEEDED
    assert list(runner.log_lines(handle, "worker")) == ["sent lab 1\n"]


def test_an_app_that_cannot_run_is_refused(runner):
    with pytest.raises(InvalidJob, match="min_replicas"):
        runner.run(AppDef("bad", [role("true", min_replicas=2)]), "local")


def test_a_container_runtime_in_cfg_keeps_a_components_image(runner):
    app = AppDef("hello", [Role("worker", TORCHX_IMAGE, entrypoint="true")])
    assert TORCHX_IMAGE in str(runner.dryrun(app, "local", cfg={"container_runtime": "docker"}))
    assert TORCHX_IMAGE not in str(runner.dryrun(app, "local"))


def test_a_job_is_followed_and_cancelled_where_its_cfg_sent_it(runner, tmp_path):
    handle = runner.run(AppDef("long", [shell("sleep 600")]), "local", cfg={"job_root": str(tmp_path)})
    assert not runner.status(handle).is_terminal()
    runner.cancel(handle)
    assert runner.wait(handle, wait_interval=0.2).state == AppState.CANCELLED
    assert list(tmp_path.glob("jobs/long-*"))
