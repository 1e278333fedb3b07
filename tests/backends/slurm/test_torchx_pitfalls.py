"""What TorchX's own Slurm scheduler gets wrong, and ours must not, on a real Slurm."""

import getpass
import json
import os
import stat
from pathlib import Path

import pytest
from torchx.specs import AppState

from airflow_torchx.client.job import Job
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from tests.bare import client, finish, python, role, saving, shell, submit, wait_for_line, wait_for_state
from tests.labs import wait_until


@pytest.fixture
def cluster(slurm):
    yield client("slurm", grace_period=2)
    slurm.cancel_all()


def test_a_failed_job_stays_failed_after_a_later_one_succeeds(cluster):
    failed, _ = finish(cluster, shell("exit 42"))
    _, later = finish(cluster, role("true"))
    assert later.state == AppState.SUCCEEDED
    assert (failed.status().state, failed.status().error["exit_code"]) == (AppState.FAILED, 42)


def test_a_pending_job_says_why_also_when_it_is_heterogeneous(cluster):
    later = client("slurm", sbatch_args=["--begin=now+3600"])
    plain, mixed = submit(later, role("true")), submit(later, role("true", cpu=1), role("true", name="b", cpu=2))
    wait_until(lambda: plain.status().reason == "BeginTime", "the reason")
    assert plain.status().state == mixed.status().state == AppState.PENDING
    assert mixed.status().scheduler_id.isdecimal()
    mixed.cancel()
    assert mixed.status().state == AppState.CANCELLED


def test_a_held_job_names_the_remedy(cluster):
    status = submit(client("slurm", sbatch_args=["--hold"]), role("true")).status()
    assert f"scontrol release {status.scheduler_id}" in status.reason


def test_a_job_that_a_person_cancels_is_cancelled_and_gets_its_grace(cluster, slurm):
    job = submit(cluster, saving(0.3))
    wait_for_line(job, "ready")
    slurm.run("scancel", job.status().scheduler_id)
    assert job.wait(60).state == AppState.CANCELLED
    assert "saved" in list(job.logs())


def test_more_replicas_than_nodes_run_as_one_plain_job(cluster, slurm):
    job, status = finish(cluster, shell("echo $TORCHX_REPLICA_ID", replicas=5, cpu=1, memMB=100))
    assert status.state == AppState.SUCCEEDED
    assert [list(job.logs("worker", n)) for n in range(5)] == [[str(n)] for n in range(5)]
    assert "HetJob" not in slurm.run("scontrol", "show", "job", status.scheduler_id)


@pytest.mark.each_slurm
def test_roles_of_different_sizes_get_their_own(cluster):
    report = 'echo "$TORCHX_REPLICA_ID $SLURM_CPUS_PER_TASK ${CUDA_VISIBLE_DEVICES:-none}"'
    job, status = finish(
        cluster, shell(report, name="reader", cpu=1), shell(report, name="trainer", replicas=2, cpu=4, gpu=2)
    )
    assert status.state == AppState.SUCCEEDED, status.error
    assert list(job.logs("reader")) == ["0 1 none"]
    seen = [next(job.logs("trainer", n)).split() for n in range(2)]
    assert [(words[:2], len(words[2].split(","))) for words in seen] == [(["0", "4"], 2), (["1", "4"], 2)]


@pytest.mark.each_slurm
def test_replicas_that_share_a_host_do_not_share_gpus(cluster):
    job, status = finish(cluster, shell("echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES", replicas=2, gpu=2))
    (host_a, gpus_a), (host_b, gpus_b) = (next(job.logs("worker", n)).split() for n in range(2))
    assert (status.state, host_a) == (AppState.SUCCEEDED, host_b)
    assert len({*gpus_a.split(","), *gpus_b.split(",")}) == 4


def test_a_role_outlives_one_that_is_done_whatever_the_sites_wait_time(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_WAIT", "1")
    slow = client("slurm", inherit_env=["SLURM_WAIT"])
    _, status = finish(slow, role("true", name="quick"), role("sleep", "3", name="slow"))
    assert [replica["state"] for replica in status.replicas] == ["SUCCEEDED", "SUCCEEDED"]


def test_odd_env_args_and_role_names_arrive_whole_and_stay_private(cluster, slurm):
    env = {"GPUS": "0,1,2", "CONFIG": '{"a": [1, 2], "b": "p4ss, w0rd"}'}
    source = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['GPUS'], os.environ['CONFIG']]))"
    job, status = finish(cluster, role("python", "-c", source, ":", "a b", name="my role", env=env))
    assert json.loads(next(job.logs("my role"))) == [[":", "a b"], *env.values()]
    assert stat.S_IMODE(os.stat(status.job_dir).st_mode) == 0o700
    assert "p4ss" not in slurm.run("scontrol", "write", "batch_script", status.scheduler_id, "-")
    assert (
        "p4ss"
        not in Path(status.job_dir, "request.txt").read_text() + Path(status.job_dir, "scheduler.log").read_text()
    )


def test_the_replica_that_failed_is_named_and_not_the_one_that_hung(cluster):
    _, status = finish(cluster, shell('[ "$TORCHX_REPLICA_ID" = 1 ] && exit 7; sleep 600', replicas=2))
    assert (status.error["replica"], status.error["exit_code"]) == (1, 7)
    assert status.error["host"] in {"n1", "n2", "n3"}


def test_logs_are_found_from_another_folder_and_job_root(cluster, tmp_path, monkeypatch):
    job, _ = finish(client("slurm", job_root=str(tmp_path / "my 100% root")), role("echo", "hello"))
    monkeypatch.chdir("/")
    assert list(Job(client("slurm"), job.handle).logs()) == ["hello"]


def test_a_requeued_job_is_never_terminal_and_keeps_both_logs(cluster, slurm):
    job = submit(
        cluster, shell('echo "run ${SLURM_RESTART_COUNT:-0}"; [ -n "$SLURM_RESTART_COUNT" ] || exec sleep 600', cpu=1)
    )
    wait_for_line(job, "run 0")
    job_id = job.status().scheduler_id
    urgent = slurm.run("sbatch", "--parsable", "-purgent", "-N3", "--exclusive", "-o/dev/null", "--wrap=sleep 600")

    def requeued():
        status = job.status()
        assert not status.ended
        return status.state == AppState.PENDING

    wait_until(requeued, "the requeue")
    slurm.run("scancel", urgent)
    slurm.restart_soon(job_id)
    status = job.wait(200)
    assert (status.state, status.scheduler_id) == (AppState.SUCCEEDED, job_id), status.error
    assert list(job.logs()) == ["run 0", "run 1"]


def test_a_controller_that_is_down_is_unreachable_and_not_an_unknown_job(cluster, slurm):
    job = submit(cluster, role("sleep", "600"))
    wait_for_state(job, "RUNNING")
    with slurm.stopped("controller"), pytest.raises(ClusterUnreachable, match="Unable to contact"):
        job.status()
    assert job.status().state == AppState.RUNNING


def test_options_reach_slurm_as_text(cluster, slurm):
    slurm.run("sacctmgr", "--immediate", "add", "account", "vision")
    slurm.run("sacctmgr", "--immediate", "add", "user", getpass.getuser(), "account=vision")
    wait_until(lambda: "Account=vision UserName=" + getpass.getuser() in slurm.run("scontrol", "show", "assoc_mgr"))
    comment = """it's "#1", $(id) \\ x"""
    cfg = {"account": "vision", "qos": "normal", "comment": comment, "time": "01:30:00", "partition": "scavenge"}
    job = submit(client("slurm", **cfg, sbatch_args=["--hold", "--nice=7"]), role("true", cpu=2, memMB=1001))
    shown = slurm.queue(f"--jobs={job.status().scheduler_id}", fields="%a|%q|%l|%P|%y|%C|%m|%k")
    assert shown == [f"vision|normal|1:30:00|scavenge|7|2|1001M|{comment}"]


@pytest.mark.parametrize(
    ("cfg", "size", "words"),
    [
        ({"partition": "nope"}, {}, "invalid partition specified: nope"),
        ({}, {"memMB": 10**7}, "Memory specification can not be satisfied"),
        ({"sbatch_args": ["--array=1-3"]}, {}, "--array=1-3"),
        ({"comment": "a\n#SBATCH --hold"}, {}, "line break"),
        ({"partiton": "main"}, {}, "partiton"),
    ],
)
def test_a_refusal_is_quoted_and_leaves_nothing(cluster, slurm, cfg, size, words):
    before = cluster.manifests()
    with pytest.raises(InvalidJob, match=words):
        submit(client("slurm", **cfg), role("true", **size))
    assert (slurm.queue(), cluster.manifests()) == ([], before)


def test_a_workers_own_variables_neither_hide_nor_change_the_job(cluster, monkeypatch):
    variables = {"SQUEUE_PARTITION": "urgent", "SBATCH_PARTITION": "nope", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "9"}
    for name, value in {**variables, "AIRFLOW__CORE__FERNET_KEY": "k", "AWS_SECRET": "s", "WANTED": "w"}.items():
        monkeypatch.setenv(name, value)
    inheriting = client("slurm", inherit_env=["WANTED", "AIRFLOW*"])
    job = submit(inheriting, python("import os, time; print(*os.environ); time.sleep(600)"))
    wait_for_line(job, "TORCHX_JOB_ID")
    assert job.status().state == AppState.RUNNING
    assert {"WANTED", "AWS_SECRET", "AIRFLOW__CORE__FERNET_KEY"} & set(next(job.logs()).split()) == {"WANTED"}


def test_an_srun_that_cannot_start_the_replicas_is_quoted(cluster):
    _, status = finish(client("slurm", srun_args=["--no-such-option"]), role("true"))
    assert "--no-such-option" in status.error["message"]


def test_a_python_that_the_nodes_lack_is_named(cluster, monkeypatch):
    monkeypatch.setattr("airflow_torchx.models.verdict.CONFIRM_SECONDS", 1)
    _, status = finish(client("slurm", python="/no/such/python"), role("true"))
    assert status.state == AppState.FAILED
    assert "/no/such/python" in status.error["message"]
