"""``@task.torchx`` and templated launchers, in one run of real Airflow."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.torch]

DAG = """
import json
from airflow.sdk import DAG, task
from airflow.sdk.log import mask_secret
from airflow_torchx.launchers import SlurmRay, Torchrun

PASSWORD = 'hun"ter' + "2"

with DAG("functions", params={"size": 3}, default_args={"entrypoint": "meant for operators"}):
    @task
    def two():
        return 2

    @task
    def texts():
        return ["{{ not a template }}"]

    @task.torchx(launcher=Torchrun(nproc_per_node=two()), deferrable=True)
    def ranks(label, params) -> dict:
        import os
        return {"label": label, "size": params["size"], "rank": os.environ["RANK"], "of": os.environ["WORLD_SIZE"]}

    @task.torchx(launcher=Torchrun(2))
    def fails():
        import os
        if os.environ["RANK"] == "1":
            raise KeyError("on rank 1")

    @task.torchx
    def echo(value, **context):
        return [value, context["run_id"]]

    @task.torchx(pre_execute=lambda context: mask_secret(PASSWORD))
    def leaks(password):
        print("the password is", password)

    @task.torchx
    def outsider():
        return json.dumps(1)

    @task.torchx(launcher=SlurmRay(env_vars={"TOKEN": "of " + "ray"}), dryrun=True)
    def rehearsed():
        pass

    echo.override(task_id="after")(ranks("{{ dag.dag_id }}")["of"])
    echo.expand(value=texts())
    fails(), leaks(PASSWORD), outsider.override(retries=2)(), rehearsed()
"""


@pytest.fixture(scope="module")
def run(dag_test):
    return dag_test(DAG)


def test_templates_xcoms_and_the_context_go_in_and_rank_0s_value_comes_out(run):
    assert run["ranks"].xcom["return_value"] == {"label": "functions", "size": 3, "rank": "0", "of": "2"}
    assert run["ranks"].xcom["handle"].startswith("local://")
    value, run_id = run["after"].xcom["return_value"]
    assert (value, run_id.startswith("manual")) == ("2", True)


def test_a_mapped_xcom_is_not_taken_for_a_template(run):
    assert run["echo", 0].xcom["return_value"][0] == "{{ not a template }}"


def test_a_ranks_exception_is_the_tasks_error(run):
    assert "KeyError: 'on rank 1'" in run["fails"].error.splitlines()[0]
    assert 'raise KeyError("on rank 1")' in run["fails"].xcom["error"]["traceback"]


def test_a_masked_argument_is_redacted_from_the_jobs_own_log(run):
    log = Path(run["leaks"].xcom["job_dir"], "replicas/worker.0/stdout.log")
    assert log.read_text() == "the password is ***\n"


def test_a_name_from_outside_is_refused_with_no_job_and_no_retry(run):
    assert "uses 'json' from outside itself" in run["outsider"].error
    assert (run["outsider"].tries, run["outsider"].xcom["handle"]) == (1, None)


def test_a_dry_run_returns_the_request_and_shows_no_variables_value(run):
    assert "torchx_ray.py" in run["rehearsed"].xcom["return_value"]
    assert "of ray" not in json.dumps([run["rehearsed"].rendered, run["rehearsed"].xcom, run["rehearsed"].log])
