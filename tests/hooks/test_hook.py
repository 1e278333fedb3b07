"""The hook's own part: which cluster it means. tests/conformance has what it does there."""

import pytest
from airflow.providers_manager import ProvidersManager
from airflow.sdk.log import mask_secret
from airflow.sdk.providers_manager_runtime import ProvidersManagerTaskRuntime
from torchx.specs import AppDef, AppState, Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.hooks.torchx import hook_for_cluster
from airflow_torchx.task.state import ClusterRef
from tests.labs import free_port
from tests.labs.dagtest import connection_env


@pytest.fixture
def connect(monkeypatch):
    def add(conn_id, scheduler, **fields):
        connection = {"conn_type": "torchx", "extra": {"scheduler": scheduler}, **fields}
        for name, value in connection_env({conn_id: connection}).items():
            monkeypatch.setenv(name, value)

    return add


def echo(*args):
    return AppDef("echo", [Role("main", "", entrypoint="echo", args=list(args))])


def test_the_default_connection_is_used_unless_another_scheduler_is_named(connect):
    assert TorchXHook().cluster.scheduler == "local"
    connect("torchx_default", "slurm", host="127.0.0.1")
    hosts = [TorchXHook(scheduler=name).cluster.endpoint.host for name in (None, "Slurm", "local")]
    assert hosts == ["127.0.0.1", "127.0.0.1", None]


def test_a_job_that_had_no_connection_is_not_looked_for_on_a_later_default(connect):
    connect("torchx_default", "slurm", host="127.0.0.1")
    assert hook_for_cluster(ClusterRef(conn_id=None, scheduler="slurm", cfg={})).cluster.endpoint.host is None


def test_a_handle_is_enough_and_masked_values_are_redacted(connect):
    mask_secret("only-airflow-knows")
    handle = TorchXHook(scheduler="local").submit(echo("--key=only-airflow-knows")).handle
    connect("torchx_default", "slurm")
    hook = TorchXHook()
    assert hook.job(handle).wait(120).state == AppState.SUCCEEDED
    assert list(hook.job(handle).logs()) == ["--key=***"]
    assert hook.statuses([handle])[handle].state == AppState.SUCCEEDED


def test_a_masked_value_in_setup_is_not_in_a_dry_run():
    mask_secret("only-airflow-knows")
    request = TorchXHook(scheduler="local", cfg={"setup": "export KEY=only-airflow-knows"}).dryrun(echo())
    assert "export KEY=***" in request


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda hook: hook.job("4812"), "not a job handle"),
        (lambda hook: hook.job("slurm://torchx/4812"), "leave scheduler out"),
        (lambda hook: hook.statuses("local://airflow/job"), "pass a list"),
        (lambda hook: hook.submit(echo(), key=""), "is not a key"),
        (lambda hook: hook.submit(echo(), workspce="."), "workspace"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InvalidJob, match=message):
        call(TorchXHook(scheduler="local"))


def test_a_connection_that_does_not_exist_is_named():
    with pytest.raises(InvalidJob, match="torchx_conn_id='typo'"):
        TorchXHook("typo").dryrun(echo())


def test_the_runner_has_our_schedulers_and_torchxs_own():
    hook = TorchXHook()
    with hook.get_runner() as runner:
        assert {"local", "slurm", "lsf", "ray", "kubernetes", "local_docker"} <= set(runner.scheduler_backends())
        handle = runner.run(echo("hello"), "local")
        assert runner.wait(handle, wait_interval=0.2).state == AppState.SUCCEEDED
    assert list(hook.job(handle).logs()) == ["hello"]


def test_the_test_button_tells_a_cluster_that_answers_from_one_that_does_not(connect):
    connect("here", "local")
    connect("closed", "slurm", host="127.0.0.1", port=free_port())
    connect("typo", "slrum")
    answers = [TorchXHook(name).test_connection() for name in ("here", "closed", "typo")]
    assert [passed for passed, _ in answers] == [True, False, False]
    assert "slurm" in answers[2][1]


def test_airflow_knows_the_connection_type_and_its_form():
    assert ProvidersManagerTaskRuntime().hooks["torchx"].connection_testable
    fields = {name.removeprefix("extra__torchx__") for name in ProvidersManager().connection_form_widgets}
    assert {"scheduler", "cfg", "env", "default_resource"} <= fields


def test_the_folder_may_be_a_string(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/data").write_text("sent\n")
    job = TorchXHook(folder=str(tmp_path)).submit(entrypoint="cat", args=["data"], workspace="code")
    assert job.wait(120).state == AppState.SUCCEEDED
    assert list(job.logs()) == ["sent"]
