"""The sensor through real Airflow. tests/lifecycle has its reschedule mode and its kills."""

import pytest

DAG = """
from datetime import timedelta

from airflow.sdk import DAG

from airflow_torchx.operators import TorchXOperator, TorchXSensor

def submit(name, command):
    task = TorchXOperator(task_id=name, entrypoint="sh", args=["-c", command], wait_for_completion=False)
    return task.output["handle"]

with DAG("sensors"):
    good = submit("good", 'echo hello; echo 7 >"$TORCHX_RESULT_FILE"')
    bad = submit("bad", "exit 3")
    endless = submit("endless", "exec sleep 600")

    TorchXSensor(task_id="poke", handle=good)
    TorchXSensor(task_id="fails", handle=bad, deferrable=True, silent_fail=True)
    TorchXSensor(task_id="soft", handle=bad, soft_fail=True)
    TorchXSensor(task_id="no_handle", handle="4812", retries=1, retry_delay=timedelta(0))
    leaves = TorchXSensor(task_id="leaves", handle=endless, timeout=1, soft_fail=True)
    leaves >> TorchXSensor(
        task_id="cancels", handle=endless, timeout=5, deferrable=True, cancel_on_kill=True, trigger_rule="all_done"
    )
"""

FOREIGN = """
from airflow.sdk import DAG

from airflow_torchx.operators import TorchXSensor

with DAG("foreign"):
    TorchXSensor.partial(task_id="wait", deferrable=True).expand(handle=HANDLES)
"""


@pytest.fixture(scope="module")
def run(dag_test):
    return dag_test(DAG)


def test_it_follows_the_logs_and_pushes_the_operators_keys(run):
    value = run["poke"].xcom["return_value"]
    assert set(value) == set(run["good"].xcom["return_value"])
    assert (value["state"], value["result"], value["handle"]) == ("SUCCEEDED", 7, run["good"].xcom["handle"])
    assert "[worker/0] hello" in run["poke"].log


def test_it_fails_when_the_job_does(run):
    assert (run["fails"].error_types[0], run["fails"].xcom["error"]["exit_code"]) == ("ApplicationFailed", 3)
    assert run["soft"].state == "skipped"


def test_a_bad_handle_is_refused_and_not_retried(run):
    assert (run["no_handle"].tries, run["no_handle"].error_types[0]) == (1, "InvalidJob")


def test_at_its_timeout_it_cancels_the_job_only_if_asked_to(run):
    assert (run["leaves"].state, run["leaves"].xcom["state"]) == ("skipped", "RUNNING")
    assert (run["cancels"].error_types[0], run["cancels"].xcom["state"]) == ("AirflowSensorTimeout", "CANCELLED")


def test_it_watches_jobs_that_others_submitted(dag_test, slurm):
    ids = [slurm.run("sbatch", "--parsable", "--output=/dev/null", f"--wrap=exit {code}") for code in (0, 3)]
    run = dag_test(FOREIGN.replace("HANDLES", repr([f"slurm://torchx/{job_id}" for job_id in ids])))
    assert [(task.state, task.xcom["scheduler_id"]) for task in run.mapped("wait")] == [
        ("success", ids[0]),
        ("failed", ids[1]),
    ]
