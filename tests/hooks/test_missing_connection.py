"""A connection that Airflow does not find: while its secrets backend fails, and in a plain script."""

import json
import shutil
import sys

import pytest

from airflow_torchx.hooks import TorchXHook
from airflow_torchx.spec.implicit_local import ConnectionNotFound
from tests.labs import ROOT, run
from tests.labs.dagtest import migrated_database

DAG = """
from datetime import timedelta
from pathlib import Path
from airflow.sdk import DAG
from airflow_torchx.operators import TorchXOperator

def backend_fails_in_try(number):
    # Airflow reports the failure of a secrets backend as a connection that is not defined.
    def before(context):
        from airflow.secrets.environment_variables import EnvironmentVariablesBackend as Backend

        def fail(*args, **kwargs):
            raise TimeoutError("the vault does not answer")

        Backend.working = getattr(Backend, "working", Backend.get_conn_value)
        Backend.get_conn_value = fail if context["ti"].try_number == number else Backend.working
    return before

def job(name, fails_in, script="true", **more):
    where = Path(__file__).with_name(name)
    TorchXOperator(
        task_id=name, entrypoint="sh", args=["-c", f'echo "${{SITE:-worker}}" >> {where}; {script}'],
        pre_execute=backend_fails_in_try(fails_in), retries=2, retry_delay=timedelta(0), **more,
    )

with DAG("vault"):
    job("partition", 1, cfg={"partition": "h100"})
    job("gpus", 1, gpu=8)
    job("named", 1, torchx_conn_id="torchx_default")
    job("plain_retry", 2, script='[ "$AIRFLOW_CTX_TRY_NUMBER" != 1 ]')
"""
CLUSTER = {"conn_type": "torchx", "extra": {"scheduler": "local", "env": {"SITE": "cluster"}}}


def test_a_task_is_retried_until_the_secrets_backend_answers_and_never_runs_on_the_worker(dag_test):
    done = dag_test(DAG, connections={"torchx_default": CLUSTER}, env={"CUDA_VISIBLE_DEVICES": ""})
    seen = {task.task_id: (task.state, task.tries, (done.folder / task.task_id).read_text()) for task in done.tasks}
    assert seen == {
        "partition": ("success", 2, "cluster\n"),
        "gpus": ("success", 2, "cluster\n"),
        "named": ("success", 2, "cluster\n"),
        "plain_retry": ("success", 3, "cluster\ncluster\n"),
    }


@pytest.mark.parametrize(
    ("cfg", "job"),
    [
        ({"partition": "h100"}, {"entrypoint": "true"}),
        ({"lsf_queue": "long"}, {"entrypoint": "true"}),
        ({"namespace": "ml"}, {"entrypoint": "true"}),
        ({"gpu_type": "h100"}, {"entrypoint": "true"}),
        ({}, {"entrypoint": "true", "gpu": 3}),
        ({}, {"entrypoint": "true", "gpu": 2, "num_replicas": 2}),
        ({}, {"component": "dist.ddp", "component_args": {"m": "train", "gpu": 8}}),
        ({}, {"script": "#!/bin/sh\n#SBATCH -N 2\ntrue\n"}),
    ],
)
def test_a_clusters_job_is_refused_with_the_ways_to_choose(monkeypatch, cfg, job):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(ConnectionNotFound, match=r'torchx_default.*torchx_conn_id.*scheduler="local"'):
        TorchXHook(cfg=cfg).submit(**job)


def test_a_job_that_fits_the_worker_or_names_it_runs_there(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    (tmp_path / ".torchxconfig").write_text("[cli:run]\nscheduler = local_cwd\n")
    for hook, gpu in (
        (TorchXHook(cfg={"time": "5m", "partition": ""}), 2),
        (TorchXHook(scheduler="local", cfg={"partition": "h100"}), 8),
        (TorchXHook(cfg={"partition": "h100"}, folder=tmp_path), 8),
    ):
        assert "local://" in hook.dryrun(entrypoint="true", gpu=gpu)


@pytest.mark.slow
def test_a_plain_script_finds_the_connections_in_airflows_database(tmp_path):
    shutil.copy(migrated_database(), tmp_path / "airflow.db")
    env = {"AIRFLOW_HOME": str(tmp_path)}
    run(sys.executable, "-m", "airflow", "connections", "add", "gpu", "--conn-json", json.dumps(CLUSTER), env=env)
    script = (
        "from airflow_torchx.hooks import TorchXHook\n"
        "job = TorchXHook('gpu').submit(entrypoint='printenv', args=['SITE'])\n"
        "print(job.wait(120).state.name, *job.logs())"
    )
    assert run(sys.executable, "-c", script, env=env, cwd=ROOT).splitlines()[-1] == "SUCCEEDED cluster"


def test_a_script_with_no_database_is_told_how_to_provide_the_connection():
    with pytest.raises(ConnectionNotFound, match=r"AIRFLOW_HOME.*AIRFLOW_CONN_GPU"):
        TorchXHook("gpu").dryrun(entrypoint="true")
