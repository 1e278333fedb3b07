"""A task finds its own job again, and no other, through real Airflow on the local scheduler."""

import pytest

DAG = """
import json
import os
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

from airflow.sdk import DAG, Variable, get_current_context, task

from airflow_torchx.operators import TorchXOperator
from airflow_torchx.client import native
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.worker.task_context import task_identity

FOLDER = Path(ARGUMENT)
judge = native.judge


def slow_to_believe(handle, seen):
    '''As when Slurm preempts a job that has just written its result.'''
    verdict = judge(handle, seen)
    return verdict._replace(confirm_for=1) if "doubted" in handle and verdict.status.ended else verdict


native.judge = slow_to_believe


class Doubted(TorchXOperator):
    def defer(self, **kwargs):
        assert not (FOLDER / "deferred").exists()
        (FOLDER / "deferred").touch()
        super().defer(**kwargs)


class Edited(TorchXOperator):
    '''Its first try dies, and each try finds the connection as `cfgs` has it: None for not at all.'''

    def __init__(self, cfgs, **kwargs):
        super().__init__(torchx_conn_id=kwargs["task_id"], retries=len(cfgs) - 1, **kwargs)
        self.cfgs = cfgs

    def execute(self, context):
        self.number, name = context["ti"].try_number, f"AIRFLOW_CONN_{self.task_id.upper()}"
        os.environ.pop(name, None)
        if (cfg := self.cfgs[self.number - 1]) is not None:
            os.environ[name] = json.dumps({"conn_type": "torchx", "extra": {"scheduler": "local", "cfg": cfg}})
        if self.number > 1:
            return super().execute(context)
        with patch.object(TaskRunner, "_wait", side_effect=RuntimeError("the worker dies")):
            return super().execute(context)


with DAG("finding", default_args={"retry_delay": timedelta(0)}):
    Doubted(task_id="doubted", entrypoint="true", deferrable=True)
    Edited(task_id="moved", entrypoint="true", cfgs=[{}, {"job_root": str(FOLDER), "outage_limit": 1}])
    Edited(task_id="hiccup", entrypoint="true", cfgs=[{}, None, {}])

    @task
    def loop():
        for entrypoint in ("true", "false"):
            TorchXOperator(task_id="inner", entrypoint=entrypoint).execute(get_current_context())

    @task
    def identities():
        found = [task_identity(get_current_context(), "torchx")]
        with patch.dict(os.environ, AIRFLOW__CORE__DAGS_FOLDER="/another/worker"):
            found.append(task_identity(get_current_context(), "torchx"))
        for key in Variable.keys("torchx_"):  # As in another database.
            Variable.delete(key)
        return [*found, task_identity(get_current_context(), "torchx")]

    loop()
    identities()
"""


@pytest.fixture(scope="module")
def run(dag_test, tmp_path_factory):
    return dag_test(DAG.replace("ARGUMENT", repr(str(tmp_path_factory.mktemp("finding")))))


def test_a_success_that_each_new_process_doubts_is_deferred_once(run):
    assert run["doubted"].state == "success"


@pytest.mark.parametrize(("name", "tries"), [("moved", 2), ("hiccup", 3)])
def test_a_retry_adopts_its_job_although_the_connection_gained_a_root_or_was_missing_for_a_while(run, name, tries):
    task = run[name]
    assert (task.state, task.tries, len(task.xcom["attempts"])) == ("success", tries, 1)
    assert "Adopted local job" in task.log


def test_a_second_operator_of_one_name_in_a_task_is_refused_and_not_given_the_firsts_success(run):
    assert (run["loop"].state, run["loop"].error_types[0]) == ("failed", "InvalidJob")
    assert "give each operator its own" in run["loop"].error


def test_a_tasks_identity_belongs_to_airflows_database_and_not_to_a_workers_settings(run):
    first, on_another_worker, in_another_airflow = run["identities"].xcom["return_value"]
    assert first == on_another_worker != in_another_airflow
