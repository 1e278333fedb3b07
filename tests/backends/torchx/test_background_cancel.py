"""The process that finishes a killed task's cancel, on one of TorchX's own schedulers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from airflow_torchx.spec import resolve_cluster
from airflow_torchx.task import background_cancel


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """The paths of the jobs that a stand-in for Kubernetes's API server has."""
    paths = set()

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            job = {"status": {"state": {"phase": "Running"}}, "metadata": {}, "spec": {"tasks": []}}
            self.answer(job)

        def do_DELETE(self):
            self.answer({}, then=paths.discard)

        do_PUT = do_PATCH = do_DELETE  # Later releases abort a job and keep it.

        def log_message(self, *_):
            pass

        def answer(self, body, then=lambda path: None):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.partition("?")[0].removesuffix("/status")
            status = 200 if path in paths else 404
            then(path)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        config = {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
            "clusters": [{"name": "lab", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield paths
        server.shutdown()


@pytest.mark.slow
def test_kubernetes_has_the_cancel_when_the_hand_over_returns(jobs, tmp_path):
    jobs.add("/apis/batch.volcano.sh/v1alpha1/namespaces/ml/jobs/train")
    cfg = {"queue": "default", "namespace": "ml", "job_root": tmp_path, "outage_limit": 20}
    background_cancel._hand_over(resolve_cluster(None, scheduler="kubernetes", cfg=cfg), "ml:train")
    assert not jobs
