"""Faults in the middle of a submission, injected by a stand-in for the dashboard."""

import json

from airflow_torchx.core.handle import app_id_of
from tests.schedulers.ray.harness import scheduler
from tests.schedulers.ray.test_connection import JOB, serving


def test_a_proxys_refusal_after_an_unanswered_submission_does_not_abandon_the_job():
    submissions, blips = [], [(404, "text/html", b"No route")]

    def dashboard(method, path, headers, body):
        if path.startswith("/api/packages/"):
            return 200, "text/plain", b""
        if method == "POST":
            submissions.append({**json.loads(body), "status": "RUNNING"})
            return 504, "text/html", b"Gateway Timeout"
        if not submissions:
            return 404, "text/plain", b"Job does not exist"
        return blips.pop() if blips else (200, "application/json", json.dumps(submissions[0]).encode())

    with serving(dashboard) as url:
        assert scheduler(url).start(JOB, "key").scheduler_id == app_id_of("key")
    assert (len(submissions), blips) == (1, [])
