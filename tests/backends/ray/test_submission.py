"""Faults in the middle of a submission, injected by a stand-in for the dashboard."""

import json

from airflow_torchx.backends.ray.request import DRIVER_CONFIG, WITHDRAWN
from airflow_torchx.models.handle import app_id_of
from tests.backends.ray.harness import scheduler
from tests.backends.ray.test_connection import JOB, refusal, serving


def serving_as_ray(answer):
    version = 200, "application/json", b'{"ray_version": "2.61.0"}'
    return serving(lambda method, path, *rest: version if path == "/api/version" else answer(method, path, *rest))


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

    with serving_as_ray(dashboard) as url:
        assert scheduler(url).start(JOB, "key").scheduler_id == app_id_of("key")
    assert (len(submissions), blips) == (1, [])


def test_a_refusal_after_an_unanswered_submission_stands_once_the_key_is_withdrawn():
    submissions = []
    answers = iter([(504, "text/html", b""), (400, "text/plain", b"not like this"), (200, "application/json", b"{}")])

    def dashboard(method, path, headers, body):
        if method == "POST":
            submissions.append(json.loads(body))
            return next(answers)
        return (200, "text/plain", b"") if "/packages/" in path else (404, "text/plain", b"Job does not exist")

    with serving_as_ray(dashboard) as url:
        assert "not like this" in refusal(scheduler(url))
    assert WITHDRAWN in submissions[-1]["metadata"]


def test_a_refused_submission_leaves_its_secrets_for_ray_to_clear_away():
    config_uris, asked_for = [], []

    def dashboard(method, path, headers, body):
        if method == "POST":
            config_uris.append(json.loads(body)["metadata"][DRIVER_CONFIG])
            return 400, "text/plain", b"not like this"
        if method == "GET":
            asked_for.append(path)
        return (200, "text/plain", b"") if "/packages/" in path else (404, "text/plain", b"Job does not exist")

    with serving_as_ray(dashboard) as url:
        refusal(scheduler(url))
    assert asked_for[-1].endswith(config_uris[0].removeprefix("gcs://"))
