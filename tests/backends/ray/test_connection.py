"""Reaching a dashboard, also through a proxy, and being told what is wrong when that fails."""

import json
import os
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from torchx.specs import AppState

from airflow_torchx.backends.ray.address import address_of
from airflow_torchx.client.job import Job
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.models.cluster import Endpoint
from airflow_torchx.models.handle import app_id_of, new_key
from airflow_torchx.models.workspace import Snapshot
from tests.backends.ray.harness import scheduler, shell, spec
from tests.labs import free_port, run

JOB = spec(shell("echo through"))
HEADERS = {"X-Team": "vision-secret"}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    key, cert = (tmp_path_factory.mktemp("tls") / name for name in ("key.pem", "cert.pem"))
    names = ["-subj", "/CN=lab", "-addext", "subjectAltName=IP:127.0.0.1"]
    curve = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    run("openssl", "req", "-x509", *curve, "-nodes", "-days", 2, "-keyout", key, "-out", cert, *names)
    return cert, key


@contextmanager
def serving(answer, certificate=None):
    """Serve ``answer(method, path, headers, body) -> (status, content type, body)``, and give the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, kind, data = answer(self.command, self.path, self.headers, body)
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_PUT = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()


def refusal(client, job=JOB):
    with pytest.raises(InvalidJob) as caught:
        client.start(job, new_key("test"))
    return str(caught.value)


def test_a_job_runs_once_through_https_a_prefix_and_headers_though_its_submission_gets_no_answer(ray_lab, certificate):
    posts = []

    def proxy(method, path, headers, body):
        assert (headers["X-Team"], headers["Authorization"]) == (HEADERS["X-Team"], f"Bearer {ray_lab.token}")
        response = ray_lab.api(path.removeprefix("/teams/my-ray"), method, content=body)
        if method == "POST":
            posts.append(path)
            return 504, "text/html", b"Gateway Timeout"
        return response.status_code, response.headers.get("Content-Type", ""), response.content

    with serving(proxy, certificate) as url:
        extra = {"ca_cert": str(certificate[0]), "headers": HEADERS}
        client = scheduler(f"{url}/teams/my-ray/#/overview", ray_lab.token, extra)
        job = Job(client, client.handle(client.start(JOB, new_key("test")).app_id))
        assert job.wait(timeout=300).state == AppState.SUCCEEDED
        assert (list(job.logs()), posts) == (["through"], ["/teams/my-ray/api/jobs/"])


def test_real_ray_refuses_a_missing_token_a_wrong_one_and_a_wrong_url(ray_lab):
    assert "needs a token" in refusal(scheduler(ray_lab.url))
    wrong = refusal(scheduler(ray_lab.url, "not-the-token"))
    assert "refused the token" in wrong
    assert "not-the-token" not in wrong
    assert "check the URL's port and path" in refusal(scheduler(f"{ray_lab.url}/ray", ray_lab.token))
    assert "does not speak TLS" in refusal(scheduler(ray_lab.url.replace("http", "https"), ray_lab.token))


def test_a_token_that_was_replaced_is_read_again_but_sent_to_no_other_host(ray_lab, monkeypatch):
    def store(**changes):
        monkeypatch.setenv("AIRFLOW_CONN_ROTATED", json.dumps({**ray_lab.connection, **changes}))

    store(password="expired")
    job = TorchXHook("rotated").job(f"ray://torchx/{app_id_of('key')}")
    for changes in ({"password": "expired"}, {"host": f"{ray_lab.url}/another-cluster"}):
        store(**changes)
        with pytest.raises(ClusterUnreachable, match="refused the token"):
            job._client.manifests()
    store()
    assert not job.status().exists


def test_an_oversized_workspace_is_refused_before_anything_is_queued(ray_lab):
    client, key = scheduler(ray_lab.url, ray_lab.token), new_key("test")
    heavy = spec(shell("true"), workspace=Snapshot(os.urandom(8).hex(), lambda: bytes(101 << 20)))
    with pytest.raises(InvalidJob, match=r"workspace packs to 101\.0 MiB, and Ray takes 100 MiB"):
        client.start(heavy, key)
    assert ray_lab.api(f"/api/jobs/{app_id_of(key)}").status_code == 404


def test_an_unknown_authority_is_refused_unless_it_is_named_or_checks_are_off(certificate):
    with serving(lambda *_: (200, "application/json", b"[]"), certificate) as url:
        assert "is not trusted" in refusal(scheduler(url))
        for extra in ({"ca_cert": certificate[0].read_text()}, {"verify": "false"}):
            assert scheduler(url, extra=extra).manifests() == []


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((200, "text/html", b"<html>Sign in</html>"), "does not answer as Ray does"),
        ((302, "text/html", b""), "HTTP 302"),
        ((404, "text/html", b"This page does not exist"), "HTTP 404"),
        ((403, "text/plain", b"no"), "refused the token"),
        ((502, "text/plain", b"upstream saw Bearer the-token"), r"answered 502: upstream saw Bearer \*\*\*"),
    ],
)
def test_an_answer_that_is_not_rays_never_makes_a_job_lost(answer, words):
    with serving(lambda *_: answer) as url, pytest.raises(ClusterUnreachable, match=words):
        scheduler(url, "the-token").statuses([app_id_of("key")])


def test_a_closed_port_is_an_outage_up_to_the_limit():
    with pytest.raises(ClusterUnreachable, match=r"cannot be reached.*outage_limit"):
        scheduler(f"127.0.0.1:{free_port()}", outage_limit=0.1).start(JOB, "key")


@pytest.mark.parametrize(
    ("endpoint", "url"),
    [
        (Endpoint("my-ray-head"), "http://my-ray-head:8265"),
        (Endpoint("my-ray-head", 9000), "http://my-ray-head:9000"),
        (Endpoint("my-ray-head", schema="https"), "https://my-ray-head"),
        (Endpoint(" https://my-ray-head/a/b ", 8443), "https://my-ray-head:8443/a/b"),
        (Endpoint("my-ray-head:80/team"), "http://my-ray-head/team"),
        (Endpoint("[::1]:8265"), "http://[::1]:8265"),
    ],
)
def test_a_host_is_read_as_people_write_it(endpoint, url):
    assert address_of(endpoint, None).url == url


@pytest.mark.parametrize(
    ("endpoint", "words"),
    [
        (Endpoint(), "needs the connection's host"),
        (Endpoint("ray://head:10001"), "not an http or https URL"),
        (Endpoint("http://head:port"), "is not a URL"),
        (Endpoint("my head"), "not an http or https URL"),
        (Endpoint("https://me:hunter2@head"), "holds a login"),
        (Endpoint("head", password="hunter2\nmore"), "one line of ASCII"),
        (Endpoint("head", extra={"headers": ["hunter2"]}), "write a dict"),
        (Endpoint("https://head", extra={"ca_cert": "/absent.pem"}), "ca_cert cannot be read"),
    ],
)
def test_a_bad_connection_is_refused_with_no_secret_in_the_message(endpoint, words):
    with pytest.raises(InvalidJob, match=words) as caught:
        address_of(endpoint, None)
    assert "hunter2" not in str(caught.value)


def test_a_connections_token_goes_to_no_other_host():
    assert address_of(Endpoint("head", password="token"), "other:8265").headers == {}
    assert address_of(Endpoint(password="token"), "other:8265").headers == {"Authorization": "Bearer token"}


def test_a_ray_that_is_too_old_is_refused_before_anything_is_sent():
    methods = set()

    def old_ray(method, path, headers, body):
        methods.add(method)
        if path == "/api/version":
            return 200, "application/json", b'{"ray_version": "2.30.0"}'
        return 404, "text/plain", b"Job does not exist"

    with serving(old_ray) as url:
        assert "runs Ray 2.30.0; upgrade the cluster to Ray 2.49 or later" in refusal(scheduler(url))
    assert methods == {"GET"}


def test_a_job_that_ray_lists_as_running_on_a_dead_node_ends_once_its_replicas_must_be_dead(monkeypatch):
    """These are Ray's answers after its head has restarted with GCS fault tolerance."""
    submission = scheduler(None).scheduler._request(JOB, "key").submission
    listed = {**submission, "status": "RUNNING", "driver_node_id": "old-head"}
    nodes = {"data": {"result": {"result": [{"state": "DEAD"}]}}}

    def restarted(method, path, headers, body):
        answers = {"/api/jobs/": [listed], f"/api/jobs/{app_id_of('key')}": listed, "/api/v0/nodes": nodes}
        answer = answers.get(path.partition("?")[0])
        return (200, "application/json", json.dumps(answer).encode()) if answer else (500, "text/plain", b"no agent")

    with serving(restarted) as url:
        client = scheduler(url, grace_period=0.01)
        job = Job(client, client.handle(app_id_of("key")))
        assert job.status().state == AppState.UNKNOWN
        monkeypatch.setattr("airflow_torchx.backends.ray.client._CUT_OFF", 0)
        assert job.wait(timeout=60).error["kind"] == "node_failure"
