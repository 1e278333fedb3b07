"""Tasks on Celery's workers and in a pod, which share no disk and reach Slurm over SSH."""

import pytest

from tests.labs import state_dir, wait_until
from tests.labs.celery import OTHER_USER, start_celery
from tests.labs.slurm import start_slurm

pytestmark = [
    pytest.mark.celery,
    pytest.mark.services,
    pytest.mark.slurm,
    pytest.mark.slow,
    pytest.mark.xdist_group("celery"),
]

DAGS = """
from datetime import timedelta
from airflow.sdk import DAG
from airflow_torchx.operators import TorchXOperator

def define(name, **more):
    script = 'echo run >> "$0.runs"; echo training; until [ -e "$0.end" ]; do sleep 0.5; done; echo 42 > "$1"'
    with DAG(name):
        args = ["-c", script, f"MARKS/{name}", "${result_file}"]
        TorchXOperator(task_id="job", entrypoint="sh", args=args, poll_interval=2, **more)

define("moved", torchx_conn_id="ssh", retries=1, retry_delay=timedelta(0))
define("impersonated", scheduler="local", run_as_user="USER", deferrable=True)
define("pod", torchx_conn_id="ssh", queue="pods")
"""
SCANCEL = """
if [ -e MARKS/busy ]; then echo "scancel: error: Unable to contact slurm controller (connect failure)" >&2; exit 1; fi
"$REAL" "$@" && touch MARKS/cancelled
"""


def until(condition, what):
    return wait_until(condition, what, timeout=300, interval=0.5)


@pytest.fixture(scope="module")
def marks():
    with state_dir("marks") as folder:
        yield folder


@pytest.fixture(scope="module")
def cluster():
    with start_slurm(nodes=1, accounting=False, ssh=True) as slurm:
        yield slurm


@pytest.fixture(scope="module")
def lab(cluster, marks):
    with start_celery() as celery:
        celery.airflow.add_connection("ssh", cluster.ssh_connection)
        celery.airflow.add_dags("workers", DAGS.replace("MARKS", str(marks)).replace("USER", OTHER_USER))
        yield celery


@pytest.fixture(scope="module")
def first_try(lab):
    """A task that watches its job on the first worker. The second worker only starts after that."""
    worker = lab.start_worker("worker-a")
    task = lab.airflow.trigger("moved")["job"]
    until(lambda: "training" in worker.task_log("moved"), "the job's line on worker-a")
    return worker, task


@pytest.fixture(scope="module")
def second_worker(lab, first_try):
    return lab.start_worker("worker-b")


def test_one_job_outlives_a_redelivery_and_is_adopted_on_another_host(lab, marks, first_try, second_worker):
    first_worker, task = first_try

    def redelivery_is_refused():
        lab.redeliver()
        return "already running" in second_worker.output

    until(redelivery_is_refused, "the redelivery to worker-b")
    assert [task.info[key] for key in ("state", "try_number", "hostname")] == ["running", 1, "worker-a"]
    handle = task.xcom("handle")

    operator = first_worker.task_process()
    first_worker.main_process().terminate()  # It takes no more tasks.
    operator.kill()
    until(lambda: "Adopted slurm job" in second_worker.task_log("moved"), "worker-b to adopt the job")
    (marks / "moved.end").touch()

    assert task.wait(try_number=2) == "success"
    assert (task.info["hostname"], task.xcom("handle"), task.xcom("result")) == ("worker-b", handle, 42)
    assert "[worker/0] training" in second_worker.task_log("moved")
    assert (marks / "moved.runs").read_text() == "run\n"


def test_a_task_of_another_user_keeps_its_job_from_the_triggerer_and_says_why(lab, marks, second_worker):
    task = lab.airflow.trigger("impersonated")["job"]
    until(lambda: "training" in second_worker.task_log("impersonated"), "the job's line")
    (marks / "impersonated.end").touch()

    assert task.wait() == "success"
    log = second_worker.task_log("impersonated")
    assert f"The job belongs to the user '{OTHER_USER}'" in log
    assert "DEFERRED" not in log
    assert f"/{OTHER_USER}/.airflow-torchx/" in task.xcom("job_dir")
    assert (marks / "impersonated.runs").read_text() == "run\n"


def test_a_pod_lasts_until_the_scheduler_has_the_cancel(lab, cluster, marks):
    task = lab.airflow.trigger("pod")["job"]
    pod = lab.start_pod("pods")
    until(lambda: "training" in pod.task_log("pod"), "the job's line in the pod")
    operator = pod.task_process()

    with cluster.wrapped("scancel", SCANCEL.replace("MARKS", str(marks))):
        (marks / "busy").touch()
        task.mark("failed")
        until(lambda: not operator.is_running(), "the task's process to end")
        (marks / "busy").unlink()
        pod.process.wait(300)
        assert (marks / "cancelled").exists()
    until(lambda: not cluster.queue(), "the job to end")
