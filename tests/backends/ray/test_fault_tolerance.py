"""A restart of a head that keeps its state in Redis."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from torchx.specs import AppState

from airflow_torchx.client.job import Job
from airflow_torchx.models import verdict
from tests.backends.ray.harness import Ray, app_id, shell, wait_for_line
from tests.labs import run, wait_until
from tests.labs.ray import start_ray

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.fixture(scope="module")
def restarted():
    """A cluster whose head restarted when one job had ended and another was running."""
    with start_ray(fault_tolerant=True) as lab:
        ray = Ray(lab)
        done, running = ray.submit(shell("echo done")), ray.submit(shell("echo holding; exec sleep 654", gpu=1))
        status = done.wait(timeout=300)
        assert status.state == AppState.SUCCEEDED
        wait_for_line(running, "holding")
        lab.stop("head")
        lab.start("head")
        yield SimpleNamespace(ray=ray, lab=lab, done=done, running=running, job_dir=Path(status.job_dir))


def test_ray_remembers_its_jobs_but_their_drivers_and_logs_go_with_the_head(restarted, monkeypatch):
    monkeypatch.setattr(verdict, "CONFIRM_SECONDS", 2.0)
    monkeypatch.setattr("airflow_torchx.backends.ray.client._CUT_OFF", 2)
    lab, running = restarted.lab, restarted.running
    assert running.wait(timeout=400).error["kind"] == "node_failure"
    wait_until(lambda: "sleep 654" not in lab.run("worker", "ps", "-eo", "args"), "the replica to end", timeout=120)
    assert lab.api(f"/api/jobs/{app_id(running)}").is_success
    anew = Job(restarted.ray.client(), restarted.done.handle)
    wait_until(lambda: anew.status().state == AppState.SUCCEEDED, "the earlier job's outcome")
    assert "output is missing" in next(anew.logs())


def test_the_gc_command_deletes_a_job_that_ended_before_the_restart(restarted):
    """It runs here because the command takes every ended job, and on the shared cluster those are other tests'."""
    env = {"AIRFLOW_CONN_RAY": json.dumps(restarted.lab.connection)}
    options = ["--conn-id", "ray", "--older-than", "1s", "--delete", "--output", "json"]
    assert restarted.job_dir.is_dir()
    listed = json.loads(run("airflow", "torchx", "gc", *options, env=env))
    assert (str(restarted.job_dir), "job", True) in [
        (each["path"].partition(":")[2], each["kind"], each["deleted"]) for each in listed
    ]
    assert not restarted.job_dir.exists()
    assert restarted.lab.api(f"/api/jobs/{app_id(restarted.done)}").status_code == 404
