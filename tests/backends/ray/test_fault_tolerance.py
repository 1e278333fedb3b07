"""A restart of a head that keeps its state in Redis."""

import pytest
from torchx.specs import AppState

from airflow_torchx.client.job import Job
from airflow_torchx.models import verdict
from tests.backends.ray.harness import Ray, app_id, shell, wait_for_line
from tests.labs import wait_until
from tests.labs.ray import start_ray

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_ray_remembers_its_jobs_but_their_drivers_and_logs_go_with_the_head(monkeypatch):
    monkeypatch.setattr(verdict, "PATIENCE", 2.0)
    monkeypatch.setattr("airflow_torchx.backends.ray.adapter._CUT_OFF", 2)
    with start_ray(fault_tolerant=True) as lab:
        ray = Ray(lab)
        done, running = ray.submit(shell("echo done")), ray.submit(shell("echo holding; exec sleep 654", gpu=1))
        assert done.wait(timeout=300).state == AppState.SUCCEEDED
        wait_for_line(running, "holding")
        lab.stop("head")
        lab.start("head")

        assert running.wait(timeout=400).error["kind"] == "node_failure"
        wait_until(lambda: "sleep 654" not in lab.run("worker", "ps", "-eo", "args"), "the replica to end", timeout=120)
        assert lab.api(f"/api/jobs/{app_id(running)}").is_success
        anew = Job(ray.client(), done.handle)
        wait_until(lambda: anew.status().state == AppState.SUCCEEDED, "the earlier job's outcome")
        assert "output is missing" in next(anew.logs())
