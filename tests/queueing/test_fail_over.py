"""`queue_timeout` and `fallbacks` through real Airflow, from real Slurm to another partition and to real Ray."""

import socket

import pytest

DAG = """
from datetime import timedelta
from airflow.sdk import DAG, task
from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator
from airflow_torchx.sensors import TorchXSensor

BUSY = {"sbatch_args": "--begin=now+7200"}
RAY = {"torchx_conn_id": "cloud"}

def job(task_id, command="true", **more):
    args = ["-c", f"echo {task_id} $TORCHX_REPLICA_ID >>MARKS; {command}"]
    return TorchXOperator(task_id=task_id, entrypoint="sh", args=args, **more)

def patient_on(scheduler):
    # A deferred task renders this anew when it wakes up, so a busy machine does not make the fallback late too.
    timeout = "{{ 600 if '%s:' in ti.xcom_pull(ti.task_id, key='handle') | string else 10 }}" % scheduler
    return {"queue_timeout": timeout, "deferrable": True}

with DAG("fail_over", default_args={"torchx_conn_id": "hpc", "poll_interval": 1, "retry_delay": timedelta(0)}):
    job("nowhere", cfg=BUSY, queue_timeout=1, fallbacks=[{"cfg": {"partition": "scavenge"}}], deferrable=True)
    job("to_ray", cfg=BUSY, fallbacks=[{**RAY, "num_replicas": 2}], **patient_on("ray"))
    job("from_ray", torchx_conn_id="cloud", cpu=1000, fallbacks=[{"torchx_conn_id": "hpc", "cpu": 1}],
        **patient_on("slurm"))

    down = {"torchx_conn_id": "down", "fallbacks": [{"torchx_conn_id": "hpc"}], "cfg": {"outage_limit": 2}}
    detached = job("detached", **down, wait_for_completion=False)
    TorchXSensor(task_id="sensor", handle=detached.output["handle"], torchx_conn_id="down")
    by_cfg = {"torchx_conn_id": "down_by_cfg", "cfg": {"outage_limit": 1}}
    other_head = {"cfg": {"dashboard_address": "DASHBOARD", "outage_limit": 300}}
    detached = job("to_other_head", **by_cfg, fallbacks=[other_head], wait_for_completion=False)
    TorchXSensor(task_id="other_sensor", handle=detached.output["handle"], **by_cfg)

    # Its first try starts on Slurm and fails. The retry finds the queue busy, and Ray lacks the checkpoints.
    busy_in_retry = {"sbatch_args": "--begin=now{{ '+7200' if ti.try_number > 1 else '' }}"}
    job("started", "exit 1", cfg=busy_in_retry, queue_timeout="{{ 1 if ti.try_number > 1 else 300 }}", retries=1,
        fallbacks=[RAY])

    job("unknown_field", fallbacks=[{"partition": "a100"}], retries=1)
    job("unknown_connection", fallbacks=[RAY, {"torchx_conn_id": "nope"}])
    job("too_short", recovery=Recovery(time_limit=1, checkpoint_lead=600), cfg={"time": "01:00:00"},
        fallbacks=[{"cfg": {"time": "00:05:00"}}])
    job("bad_size", fallbacks=[{"gpu": "many"}], retries=1)

    @task.torchx(torchx_conn_id="down", cfg={"outage_limit": 1}, fallbacks=[{"torchx_conn_id": "hpc", "cpu": 2}])
    def function():
        import os
        return os.environ["SLURM_CPUS_PER_TASK"]

    function()
"""


@pytest.fixture(scope="module")
def marks(tmp_path_factory):
    return tmp_path_factory.mktemp("fail_over") / "marks"


@pytest.fixture(scope="module")
def run(dag_test, slurm_lab, ray_lab, marks):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Nothing listens there, and nothing else can.
        dead = f"http://127.0.0.1:{closed.getsockname()[1]}"
        by_cfg = {"scheduler": "ray", "cfg": {"dashboard_address": dead}}
        connections = {
            "hpc": slurm_lab.connection,
            "cloud": ray_lab.connection,
            "down": {**ray_lab.connection, "host": dead},
            "down_by_cfg": {**ray_lab.connection, "host": None, "extra": by_cfg},
        }
        dag = DAG.replace("MARKS", str(marks)).replace("DASHBOARD", ray_lab.url)
        return dag_test(dag, connections=connections, env=slurm_lab.env)


def path_of(task):
    return [(each["torchx_conn_id"], each["fallback"], each["kind"]) for each in task.xcom["attempts"]]


def runs_of(name, marks):
    return sorted(line for line in marks.read_text().splitlines() if line.split()[0] == name)


def test_a_job_that_waits_on_slurm_is_withdrawn_and_runs_on_ray_at_the_fallbacks_size(run, marks, slurm_lab):
    task = run["to_ray"]
    assert (task.state, path_of(task)) == ("success", [("hpc", 0, "queue_timeout"), ("cloud", 1, None)]), task.log
    assert task.xcom["handle"].startswith("ray://")
    assert runs_of("to_ray", marks) == ["to_ray 0", "to_ray 1"]
    first = task.xcom["attempts"][0]
    assert slurm_lab.run("sacct", "-XnP", "--format=State", f"--jobs={first['scheduler_id']}").startswith("CANCELLED")
    assert first["message"] == "the job did not start within its queue_timeout of 10 s (BeginTime)"
    assert task.log.count("The scheduler expects the job to start at ") == 1


def test_a_job_that_waits_on_ray_is_withdrawn_and_runs_on_slurm(run, marks):
    task = run["from_ray"]
    assert (task.state, path_of(task)) == ("success", [("cloud", 0, "queue_timeout"), ("hpc", 1, None)]), task.log
    assert runs_of("from_ray", marks) == ["from_ray 0"]


def test_after_the_last_fallback_the_task_fails_with_queue_timeout(run, marks):
    task = run["nowhere"]
    assert (task.state, path_of(task)) == ("failed", [("hpc", 0, "queue_timeout"), ("hpc", 1, "queue_timeout")])
    assert ("QueueTimeout" in task.error_types, task.xcom["error"]["kind"]) == (True, "queue_timeout")
    assert not runs_of("nowhere", marks)


def test_a_cluster_that_does_not_answer_is_passed_over_and_a_sensor_follows(run, marks):
    assert path_of(run["detached"]) == [("hpc", 1, None)]
    assert "connection 'down' cannot be reached" in run["detached"].log
    assert (run["sensor"].state, runs_of("detached", marks)) == ("success", ["detached 0"])
    assert (run["other_sensor"].state, runs_of("to_other_head", marks)) == ("success", ["to_other_head 0"])
    assert run["function"].xcom["return_value"] == "2"


def test_a_run_that_has_started_stays_with_its_checkpoints(run, marks):
    task = run["started"]
    assert (task.state, path_of(task)) == ("failed", [("hpc", 0, "application"), ("hpc", 0, "queue_timeout")])
    assert "clear the task to start over without its checkpoints" in task.error
    assert runs_of("started", marks) == ["started 0"]


@pytest.mark.parametrize(
    ("task_id", "words"),
    [
        ("unknown_field", "fallbacks[0] has the unknown field 'partition'"),
        ("unknown_connection", "fallbacks[1]: "),
        ("too_short", "fallbacks[0]: Recovery.checkpoint_lead=600 s leaves no time"),
        ("bad_size", "fallbacks[0]: gpu='many'"),
    ],
)
def test_a_bad_fallback_is_refused_before_anything_is_submitted(run, task_id, words):
    task = run[task_id]
    assert (task.state, task.tries, "Submitted" in task.log) == ("failed", 1, False)
    assert words in task.error


def test_error_says_why_a_job_was_refused(run):
    error = run["bad_size"].xcom["error"]
    assert (error["kind"], error["message"]) == ("refused", run["bad_size"].error)
