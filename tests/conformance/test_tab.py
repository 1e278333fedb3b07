"""What the tab's routes tell of a job. Airflow's login and database are left to tests/ui, which has the real ones."""

import pytest

from tests.labs import wait_until
from tests.ui.job_views import running_task, tab_client


@pytest.fixture
def job(cluster, marks):
    return cluster.submit(cluster.role("diverge", marks))


@pytest.fixture
def get(cluster, job):
    view = running_task(job.handle, conn_id="conformance", scheduler=cluster.scheduler, cfg={})
    with tab_client(view) as client:
        yield lambda route, **query: client.get(route, params={"replica": "worker/0", **query}).raise_for_status()


def test_the_tab_follows_a_job_until_it_fails(get, job, marks):
    def shown():
        return get("/api/overview").json()["job"]

    def losses():
        return [plot["curves"]["loss"]["y"] for plot in get("/api/metrics").json()["replicas"].values()]

    wait_until(lambda: shown()["state"] == "RUNNING", "the job to run", timeout=300, interval=0.5)
    wait_until(lambda: get("/api/log").json()["lines"] == ["step 1"] and losses() == [[10]], "the first step")
    assert "diverge" in get("/api/request").json()["request"]

    marks.add("go on")
    wait_until(lambda: shown()["ended"], "the job to end", timeout=300, interval=0.5)
    assert (shown()["live"], shown()["error"]["message"]) == (True, "ValueError: the loss diverged")
    assert losses() == [[10, 100]]
    assert get("/api/log/search", text="STEP 2").json()["matches"] == [{"offset": 7, "line": "step 2"}]
    assert get("/api/log/download").text.splitlines() == list(job.logs("worker", 0))
