"""`check` passes on a sound connection, and names the step, the error and the remedy on a broken one."""

import pytest

from tests.labs import free_port


def failed_step(torchx, *argv):
    done = torchx("check", "-o", "json", *argv)
    *passed, failed = done.json
    assert all(step["ok"] for step in passed)
    assert not failed["ok"]
    assert failed["remedy"]
    assert failed["step"] in done.error
    return failed["step"], failed["detail"]


@pytest.mark.ssh
def test_a_sound_cluster_passes_every_step_over_ssh(torchx, connect, slurm_lab):
    connect(slurm_lab.ssh_connection)
    done = torchx("check")
    assert done.error is None
    steps = ["connection", "login", "scheduler", "job folder", "submission", "outcome", "log"]
    assert [line[:20].split(maxsplit=1) for line in done.out.splitlines()] == [["ok", f"{step:<12}"] for step in steps]


@pytest.mark.parametrize(
    ("cfg", "step", "error"),
    [
        ({"tiem": "5m"}, "connection", "tiem"),
        ({"job_root": "/dev/null/jobs"}, "job folder", "/dev/null/jobs"),
        ({"python": "/no/python"}, "submission", "/no/python"),
        ({"setup": "no-such-module load"}, "outcome", "setup"),
    ],
)
def test_a_wrong_option_fails_its_own_step(torchx, connect, cfg, step, error):
    connect(**cfg)
    failed, detail = failed_step(torchx)
    assert failed == step
    assert error in detail


def test_several_nodes_are_refused_where_there_is_only_one(torchx):
    step, detail = failed_step(torchx, "--nodes", "2")
    assert step == "connection"
    assert "not on local" in detail


def test_a_closed_port_fails_the_login(torchx, connect):
    connect({"conn_type": "torchx", "host": "127.0.0.1", "port": free_port(), "extra": {"scheduler": "slurm"}})
    assert failed_step(torchx)[0] == "login"


def test_a_partition_that_does_not_exist_fails_the_submission_in_slurms_words(torchx, connect, slurm):
    connect(slurm.connection, partition="nowhere")
    step, detail = failed_step(torchx)
    assert step == "submission"
    assert "invalid partition" in detail.lower()


def test_a_job_that_never_starts_is_explained_and_cancelled(torchx, connect, slurm):
    connect(slurm.connection, sbatch_args=["--hold"])
    step, detail = failed_step(torchx, "--timeout", "1s")
    assert step == "start"
    assert "JobHeld" in detail
    assert not [name for name in slurm.queue(fields="%j") if name.startswith("airflow-check")]


def test_ray_passes(torchx, connect, ray_lab):
    connect(ray_lab.connection, job_root=None)
    steps = torchx("check", "-o", "json").json
    assert [step["step"] for step in steps if step["ok"]] == ["connection", "scheduler", "submission", "outcome", "log"]
    assert "airflow-check" in torchx("list").out


def hosts_that_met(torchx):
    (network,) = (step for step in torchx("check", "--nodes", "2", "-o", "json").json if step["step"] == "network")
    assert network["ok"]
    return set(network["detail"].split(" reached "))


def test_two_nodes_are_two_hosts_on_lsf(torchx, connect, lsf_standin):
    connect(lsf_standin.connection)
    assert len(hosts_that_met(torchx)) == 2


def test_two_nodes_are_two_hosts_on_ray(torchx, connect, ray_lab):
    connect(ray_lab.connection, job_root=None)
    assert len(hosts_that_met(torchx)) == 2
