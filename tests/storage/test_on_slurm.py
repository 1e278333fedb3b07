"""Slurm with no accounting, on a small disk that the worker and the login node see through a cache."""

import os
from unittest.mock import patch

import pytest
from torchx.specs import AppDef

from airflow_torchx.hooks import TorchXHook
from tests.bare import client, shell, submit, wait_for_line, wait_for_state
from tests.labs.dagtest import connection_env
from tests.labs.slurm import start_slurm

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


@pytest.fixture(scope="module")
def lab():
    with start_slurm(nodes=1, accounting=False, ssh=True, cache_s=60, disk_mb=4) as lab, lab.activated():
        yield lab


def slurm(lab, **cfg):
    return client("slurm", job_root=str(lab.jobs), **cfg)


def holders(lab, secret):
    return lab.inside("grep", "-rl", secret, lab.jobs, check=False).split()


@pytest.mark.ssh
def test_a_login_node_with_a_cache_sees_the_result_and_every_line(lab, tmp_path):
    connection, go = lab.ssh_connection, tmp_path / "go"
    connection["extra"]["cfg"] = {"job_root": str(lab.jobs)}
    role = shell(f"echo first; until [ -e {go} ]; do sleep 0.1; done; seq 1000; echo 7 > $TORCHX_RESULT_FILE")
    with patch.dict(os.environ, connection_env({"cached": connection})):
        job = TorchXHook("cached").submit(AppDef("test", [role]))
    wait_for_line(job, "first")
    go.touch()
    status = job.wait(120)
    assert (status.state.name, status.result, len(list(job.logs()))) == ("SUCCEEDED", 7, 1001)


def test_on_a_full_disk_one_job_succeeds_and_another_is_cancelled(lab, tmp_path):
    go = tmp_path / "go"
    role = shell(f"echo ready; until [ -e {go} ]; do sleep 0.1; done; seq 20000")
    finishing, cancelled = submit(slurm(lab), role), submit(slurm(lab), role)
    wait_for_line(finishing, "ready")
    wait_for_line(cancelled, "ready")
    with lab.disk_full():
        cancelled.cancel()
    with lab.disk_full():
        go.touch()
        status = finishing.wait(120)
    assert (status.state.name, status.reason, cancelled.status().state.name) == ("SUCCEEDED", "", "CANCELLED")


def test_secrets_stay_for_a_requeue_and_go_when_the_job_is_cancelled_in_the_queue(lab):
    job = submit(slurm(lab), shell("echo ready; exec sleep 600"), secret_env={"TOKEN": "hunter2-requeued"})
    wait_for_line(job, "ready")
    lab.run("scontrol", "requeuehold", job.status().scheduler_id)
    wait_for_state(job, "PENDING")
    assert holders(lab, "hunter2-requeued")
    job.cancel()
    assert not holders(lab, "hunter2-requeued")


def test_secrets_go_when_a_person_cancels_a_job_that_never_started(lab):
    job = submit(slurm(lab, sbatch_args=["--hold"]), shell("true"), secret_env={"TOKEN": "hunter2-held"})
    lab.run("scancel", wait_for_state(job, "PENDING").scheduler_id)
    assert job.wait(120).state.name == "CANCELLED"
    assert not holders(lab, "hunter2-held")
