"""A TorchX Runner gets all that the hook's own submit does."""

import json

import pytest
from torchx.specs import AppDef, AppState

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
