"""Real Slurm with accounting, whose QOS and associations cap the jobs that a user may have queued."""

import getpass
from dataclasses import replace

import pytest

from airflow_torchx.backends import commands
from airflow_torchx.client.cancel import cancel
from airflow_torchx.client.garbage import collector_for
from airflow_torchx.exceptions import InvalidJob, QueueFull
from airflow_torchx.models.handle import app_id_of, new_key
from airflow_torchx.spec.build import build_spec
from airflow_torchx.spec.params import JobParams
from tests import bare
from tests.labs import state_dir, wait_until
from tests.labs.slurm import start_slurm
from tests.labs.slurm_limits import ENFORCED, add_qos, occupy

pytestmark = [pytest.mark.slurm, pytest.mark.ssh, pytest.mark.slow]

JOB = bare.spec(bare.role("true"))


@pytest.fixture(scope="module")
def capped():
    with start_slurm(nodes=1, ssh=True, conf=f"{ENFORCED}\nMaxJobCount=25") as lab:
        add_qos(lab, "two", "MaxSubmitJobsPerUser=2")
        add_qos(lab, "closed", "MaxSubmitJobsPerUser=0")
        add_qos(lab, "account", "MaxSubmitJobsPerAccount=1")
        add_qos(lab, "group", "GrpSubmitJobs=1")
        yield lab


@pytest.fixture
def slurm(capped):
    with capped.activated():
        yield capped
    capped.cancel_all()


@pytest.mark.parametrize(
    ("qos", "cap", "reason"),
    [("two", 2, "QOSMaxSubmitJobPerUserLimit"), ("account", 1, "MaxSubmitJobsPerAccount"), ("group", 1, "QOSGrp")],
)
def test_a_key_that_met_a_limit_is_taken_once_there_is_room(slurm, tmp_path, qos, cap, reason):
    client, key = bare.client("slurm", qos=qos, job_root=str(tmp_path)), new_key("test")
    others = [occupy(slurm, f"--qos={qos}") for _ in range(cap)]
    with pytest.raises(QueueFull, match=reason):
        client.start(JOB, key)
    slurm.run("scancel", others[0])
    assert client.counted_jobs()[others[0]] is False
    assert client.start(JOB, key).scheduler_id
    assert slurm.queue("--states=all", fields="%j").count(app_id_of(key)) == 1


def test_gc_keeps_a_key_that_waits_for_room_until_it_is_withdrawn(slurm, tmp_path):
    client, key = bare.client("slurm", qos="group", job_root=str(tmp_path)), new_key("test")
    occupy(slurm, "--qos=group")
    with pytest.raises(QueueFull):
        client.start(JOB, key)

    def is_garbage():
        found = collector_for(client).find(0, checkpoints=False, needed=lambda manifests: ())
        return any(each.path.endswith(app_id_of(key)) for each in found)

    assert not is_garbage()
    assert client.bar_start(app_id_of(key))
    cancel(client, app_id_of(key))
    assert is_garbage()


def test_an_array_that_is_larger_than_the_limit_is_refused_at_once(slurm, tmp_path):
    client = bare.client("slurm", qos="two", job_root=str(tmp_path))
    (tmp_path / "array.sh").write_text("#!/bin/sh\n#SBATCH --array=1-5:2\ntrue\n")
    job = build_spec(JobParams(script="array.sh"), client.cluster, folder=tmp_path, default_name="array")
    occupy(slurm, "--qos=two")
    with pytest.raises(InvalidJob, match="allows 2 submitted jobs, and this counts as 3"):
        client.start(job, new_key("array"))


def test_an_associations_limit_is_a_wait_unless_it_is_zero(slurm, tmp_path):
    def limit(count):
        slurm.run("sacctmgr", "--immediate", "modify", "user", getpass.getuser(), "set", f"MaxSubmitJobs={count}")
        shown = f"MaxSubmitJobs={count}(" if count >= 0 else "MaxSubmitJobs= "
        wait_until(lambda: shown in slurm.run("scontrol", "show", "assoc_mgr", "flags=assoc").rpartition("Cluster")[2])

    client = bare.client("slurm", job_root=str(tmp_path))
    occupy(slurm)
    try:
        limit(0)
        with pytest.raises(InvalidJob, match="AssocMaxSubmitJobLimit allows 0"):
            client.start(JOB, new_key("test"))
        limit(1)
        with pytest.raises(QueueFull, match="AssocMaxSubmitJobLimit"):
            client.start(JOB, new_key("test"))
    finally:
        limit(-1)


DAG = """
from airflow.sdk import DAG
from airflow_torchx.operators import TorchXOperator

# Every six intervals, a waiting task starts a worker to try again. A shorter interval would keep the machine busy.
with DAG("capped", default_args={"torchx_conn_id": "capped", "retries": 0, "poll_interval": 5}):
    for name, deferrable in ("blocking", False), ("deferred", True):
        TorchXOperator.partial(task_id=name, entrypoint="sh", cfg={"qos": "two"}, deferrable=deferrable).expand(
            args=[["-c", f"echo {name}{number} >>MARKS"] for number in range(2)]
        )
    TorchXOperator(task_id="stopped", entrypoint="sh", args=["-c", "echo stopped >>MARKS"], cfg={"qos": "two"},
                   deferrable=True)
    TorchXOperator(task_id="moved", entrypoint="true", cfg={"qos": "two"}, deferrable=True, queue_timeout=20,
                   fallbacks=[{"torchx_conn_id": "roomy"}])
    TorchXOperator(task_id="never", entrypoint="true", cfg={"qos": "closed"}, retries=2)
"""


def test_tasks_over_the_cap_wait_and_then_each_run_once(slurm, airflow_lab):
    others = [occupy(slurm, "--qos=two") for _ in range(2)]
    with state_dir("capped") as folder:
        airflow_lab.add_connection("capped", slurm.ssh_connection)
        roomy = {"scheduler": "local", "cfg": {"job_root": str(folder / "roomy")}}
        airflow_lab.add_connection("roomy", {"conn_type": "torchx", "extra": roomy})
        airflow_lab.add_dags("capped", DAG.replace("MARKS", str(folder / "marks")))
        run = airflow_lab.trigger("capped")
        tasks = [run[name, number] for name in ("blocking", "deferred") for number in range(2)]
        reason = "Waiting for room in the queue: Slurm's limit on submitted jobs is reached (QOSMaxSubmitJobPerUser"
        for task in tasks:
            task.wait("deferred" if task.task_id == "deferred" else "running")
            wait_until(lambda task=task: reason in task.log(), "the reason", timeout=300, interval=1)
        assert "UNSUBMITTED" in airflow_lab.cli("torchx", "list", "--conn-id=capped")
        run["stopped"].wait("deferred")
        run["stopped"].mark("failed")
        assert (run["never"].wait(), run["never"].info["try_number"]) == ("failed", 1)
        error = run["never"].xcom("error")
        assert (error["kind"], "allows 0 submitted jobs" in error["message"]) == ("refused", True)
        assert run["moved"].wait() == "success"

        slurm.run("scancel", *others)
        assert "limit on submitted jobs is reached" in run["moved"].xcom("attempts")[0]["message"]
        assert "SUCCEEDED" in airflow_lab.cli("torchx", "status", run["moved"].xcom("handle"))
        assert [(task.wait(), task.info["try_number"]) for task in tasks] == [("success", 1)] * 4
        assert sorted((folder / "marks").read_text().split()) == ["blocking0", "blocking1", "deferred0", "deferred1"]
        assert [len(task.xcom("attempts")) for task in tasks] == [1] * 4


def test_an_array_that_no_empty_job_table_could_hold_is_refused(slurm, tmp_path):
    client, params = bare.client("slurm", job_root=str(tmp_path)), JobParams(script="#!/bin/sh\n#SBATCH -a 1-25\ntrue")
    with pytest.raises(InvalidJob, match="25 elements must be fewer than MaxJobCount=25"):
        client.start(build_spec(params, client.cluster, folder=None, default_name="a"), new_key("test"))


def test_a_full_job_table_is_a_wait(slurm, tmp_path, monkeypatch):
    """It comes last, as ended jobs stay in the table for five minutes."""
    monkeypatch.setattr(commands, "_TIMEOUT", 3)  # sbatch itself goes on trying for two minutes.
    while "Job " in slurm.inside("sh", "-c", f"{slurm.state}/real/sbatch --test-only --wrap=true 2>&1", check=False):
        occupy(slurm)
    client = bare.client("slurm", job_root=str(tmp_path))
    sized = replace(JOB, app=bare.spec(bare.role("true", replicas=2, memMB=100)).app)
    for job in JOB, sized:
        with pytest.raises(QueueFull, match="temporarily"):
            client.start(job, new_key("test"))
