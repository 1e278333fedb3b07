"""Requirements on Slurm, on LSF, in a container, and through Airflow."""

import os
import shutil
from pathlib import Path

import pytest

from airflow_torchx.hooks import TorchXHook
from tests.labs import free_port
from tests.labs.dagtest import connection_env
from tests.labs.sshd import Relay, start_sshd

DAG = """
import sys
from airflow.sdk import DAG, task
from airflow_torchx.operators import TorchXOperator

with DAG("packages", params={"version": "1.0"}, default_args={"env": {"UV_DEFAULT_INDEX": INDEX}}):
    @task
    def packages():
        return ["words", "greeting==1.0"]

    @task.torchx(requirements=packages(), python=sys.executable)
    def function():
        import greeting
        return greeting.VERSION

    function()
    TorchXOperator(task_id="absent", entrypoint="true", requirements=["absent=={{ params.version }}"], retries=1)
    offline = {"UV_DEFAULT_INDEX": CLOSED, "UV_HTTP_RETRIES": "0"}
    TorchXOperator(task_id="offline", entrypoint="true", requirements=["words"], env=offline, retries=1, retry_delay=0)
"""


def hook_for(monkeypatch, connection, **cfg):
    for name, value in connection_env({"site": connection}).items():
        monkeypatch.setenv(name, value)
    return TorchXHook("site", cfg=cfg)


def output(job):
    status = job.wait(timeout=300)
    assert not status.error, status.error
    return list(status.to_dict()["logs"].values())


def test_a_function_imports_what_an_xcom_names_and_only_an_outage_is_retried(dag_test, tmp_path, index):
    (tmp_path / "dag.py").write_text(f"INDEX, CLOSED = {index.url!r}, 'http://127.0.0.1:{free_port()}'{DAG}")
    run = dag_test(tmp_path / "dag.py")
    assert run["function"].xcom["return_value"] == "1.0"
    assert "+ greeting==1.0" in run["function"].log
    assert (run["absent"].state, run["absent"].tries, run["absent"].xcom["state"]) == ("failed", 1, "UNSUBMITTED")
    assert "absent==1.0" in run["absent"].log
    assert (run["offline"].state, run["offline"].tries) == ("failed", 2)
    assert "BuildInterrupted" in run["offline"].log


@pytest.mark.ssh
def test_a_slurm_login_node_builds_for_replicas_and_for_a_script(slurm_lab, index, node_python, monkeypatch):
    hook = hook_for(monkeypatch, slurm_lab.ssh_connection, python=node_python)
    packages = [f"--index-url {index.url}", "greeting"]
    replicas = hook.submit(entrypoint="greeting", num_replicas=2, memMB=256, requirements=packages)
    assert index.asked_for_wheel
    index.requests.clear()
    script = hook.submit(script="#!/bin/bash\n#SBATCH --mem=256M\nsrun greeting\n", requirements=packages)
    assert (output(replicas), output(script), index.requests) == (["greeting 2.0"] * 2, ["greeting 2.0"], [])


def test_on_lsf(lsf_lab, index, monkeypatch):
    job = hook_for(monkeypatch, lsf_lab.connection).submit(entrypoint="greeting", requirements=["greeting"])
    assert output(job) == ["greeting 2.0"]


@pytest.mark.slow
@pytest.mark.torch
def test_the_ranks_of_the_base_pythons_torchrun_import_the_requirements(index, tmp_path):
    (tmp_path / "train.py").write_text("import greeting, torch; greeting.main()")
    hook = TorchXHook(scheduler="local", cfg={"job_root": tmp_path / "root"}, folder=tmp_path)
    (log,) = output(hook.submit(entrypoint="train.py", launcher="torchrun", requirements=["greeting"]))
    assert "greeting 2.0" in log


@pytest.fixture(scope="module")
def sshd():
    with start_sshd() as lab:
        yield lab


def over_ssh(monkeypatch, sshd, port=None, **cfg):
    """A hook for another user, who has no uv."""
    login = sshd.endpoint(port=port)
    extra = {**login.extra, "scheduler": "local"}
    connection = {"conn_type": "torchx", "host": login.host, "port": login.port, "login": login.login, "extra": extra}
    return hook_for(monkeypatch, connection, **cfg)


def name_index(sshd, index):
    (sshd.home("bash") / ".profile").write_text(
        f"export PIP_INDEX_URL={index.url} PIP_CONFIG_FILE={os.devnull} UV_NO_CONFIG=1\n"
        f"export PATH=$PATH:{Path(shutil.which('apptainer') or '/').resolve().parent}\n"
    )


@pytest.mark.slow
@pytest.mark.ssh
def test_over_ssh_uv_is_sent_once_and_a_ready_environment_costs_no_round_trip(sshd, index, monkeypatch):
    name_index(sshd, index)
    with Relay(sshd.port) as relay:
        hook = over_ssh(monkeypatch, sshd, relay.port)
        assert output(
            hook.submit(entrypoint="sh", args=["-c", "! type uv >/dev/null && greeting"], requirements=["greeting"])
        ) == ["greeting 2.0"]
        transport, calls = hook.client.store.host.transport, []
        call, sent = transport.call, relay.sent
        monkeypatch.setattr(transport, "call", lambda *args, **kwargs: calls.append(args) or call(*args, **kwargs))
        plain = hook.submit(entrypoint="true")
        count = len(calls)
        ready = hook.submit(entrypoint="greeting", requirements=["greeting"])
        assert len(calls) == 2 * count > 0
        assert relay.sent - sent < 1 << 20
        assert (output(ready), plain.wait(timeout=300).error) == (["greeting 2.0"], None)


@pytest.mark.slow
@pytest.mark.ssh
@pytest.mark.apptainer
def test_a_container_builds_with_its_own_python_from_the_hosts_index(sshd, index, monkeypatch):
    name_index(sshd, index)
    image = sshd.state / "image"
    for name in ("usr", "dev", "etc", "proc", "sys", "tmp", "var/tmp"):
        (image / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    (image / "etc/image").write_text("the image")
    with Relay(sshd.port) as relay:  # A new login, which reads the profile.
        job = over_ssh(monkeypatch, sshd, relay.port, container_runtime="apptainer", job_root="~/root").submit(
            entrypoint="sh",
            args=["-c", "cat /etc/image; greeting"],
            image=str(image),
            mounts=["type=bind,src=/usr,dst=/usr,readonly"],
            requirements=["greeting"],
        )
        assert output(job)[0].endswith("the imagegreeting 2.0")
