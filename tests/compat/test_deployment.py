"""Airflow's services with teams, and with custom backends for task state and XCom. One mapped task is deferred."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.labs import state_dir
from tests.labs.services import start_airflow
from tests.lifecycle.scene import JOB, PATIENCE, Program, WatchedTask, until

pytestmark = [pytest.mark.services, pytest.mark.slow]

SETTINGS = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).with_name("backends")), os.getenv("PYTHONPATH")])),
    "AIRFLOW__CORE__MULTI_TEAM": "True",
    "AIRFLOW__CORE__PARALLELISM": "1",
    # The lab asks for the DAG before it exists, and the API server would remember that it has no team.
    "AIRFLOW__CORE__TEAM_NAME_CACHE_TTL": "0",
    "AIRFLOW__CORE__XCOM_BACKEND": "file_backends.XCom",
    "AIRFLOW__STATE_STORE__BACKEND": "file_backends.ServerStore",
    "AIRFLOW__WORKERS__STATE_STORE_BACKEND": "file_backends.WorkerStore",
    "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "300",
    "AIRFLOW__TRIGGERER__RUNNER_HEALTH_CHECK_THRESHOLD": "300",
}
DAG = """
from airflow.sdk import DAG

from airflow_torchx.operators import TorchXOperator

with DAG("team"):
    job = {"torchx_conn_id": "gpu", "entrypoint": "{{ dag_run.conf.job }}", "poll_interval": 1}
    TorchXOperator.partial(task_id="train", deferrable=True, **job).expand(args=[["{{ dag_run.conf.folder }}"]])
"""
PASSWORD = "the-teams-password"


@pytest.fixture(scope="module")
def seen():
    """Run the task to its end, and note what shows on the way."""
    with state_dir("team") as root, start_airflow(SETTINGS) as lab:
        lab.sql("insert into team (name) values ('ml')")
        lab.sql("insert into dag_bundle_team (dag_bundle_name, team_name) values ('dags-folder', 'ml')")
        lab.stop("triggerer", "KILL")
        lab.start("triggerer@ml")
        extra = {"scheduler": "local", "cfg": {"job_root": str(root / "root")}}
        lab.add_connection("gpu", {"conn_type": "torchx", "password": PASSWORD, "team_name": "ml", "extra": extra})
        lab.add_dags("team", DAG)
        program = Program(root / "program")
        task = WatchedTask(lab.trigger("team", {"job": str(JOB), "folder": str(program.folder)}), "train", 0)

        def tab():
            where = {"dag_id": "team", "run_id": task.run.run_id, "task_id": "train", "map_index": 0}
            return lab.http.get(f"{lab.url}/torchx/api/overview", params=where).json()

        def command(*argv):
            where = ("--scheduler", "local", "--cfg", f"job_root={root / 'root'}", "-o", "json")
            return json.loads(lab.cli("torchx", *argv, *where))

        try:
            task.wait("deferred", timeout=PATIENCE)
            found = {"trigger": lab.sql("select kwargs from trigger"), "live": tab(), "list": command("list")}
            program.print_up_to(2)
            logs = lab.state / "logs"

            def shown():
                return any("line 2." in path.read_text() for path in logs.rglob("*.trigger.*"))

            until(lambda: shown() or task.state != "deferred")
        finally:
            program.exit()
        found.update(state=task.wait(timeout=PATIENCE), log=task.log(), gc=command("gc", "--older-than", "0.001s"))
        shutil.rmtree(root / "root/jobs")
        (root / "root/jobs").mkdir()
        found["recalled"] = until(lambda: (page := tab()).get("notice") and page)
        return found


def test_the_triggerer_follows_a_teams_job_and_the_password_is_not_stored(seen):
    assert seen["state"] == "success"
    assert "this worker takes over" not in seen["log"]
    assert "connection" in str(seen["trigger"])
    assert PASSWORD not in str(seen["trigger"]) + seen["log"]


def test_the_tab_reaches_the_teams_cluster(seen):
    page = seen["live"]
    assert (page["task"]["state"], page["notice"], page["job"]["live"]) == ("deferred", None, True)


def test_the_tab_shows_what_the_xcom_backend_holds_once_the_job_is_gone(seen):
    assert "line 2." in seen["recalled"]["job"]["logs"]["worker/0"]


def test_list_and_gc_find_the_jobs_task(seen):
    (job,) = seen["list"]
    assert (job["task_id"], job["map_index"], job["orphan"]) == ("train", 0, None)
    assert "job" in [each["kind"] for each in seen["gc"]]
