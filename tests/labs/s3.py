"""A real S3 server, SeaweedFS, on loopback, and an Airflow that has the Amazon and OpenLineage providers."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import quote
from uuid import uuid4

import httpx
import pytest

from tests.labs import ROOT, free_port, state_dir, wait_until
from tests.labs.dagtest import DagTester, start_dag_tester

#: These providers are kept out of .venv, where they would slow the start of every Airflow.
PROVIDERS = ROOT / ".tools/providers"
PROVIDERS_ENV = {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PROVIDERS)])),
    # So that no client looks for credentials anywhere, or for a server other than the connection's.
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_ACCESS_KEY_ID": "unused",
    "AWS_SECRET_ACCESS_KEY": "unused",
}
KEY, SECRET = "lab-access-key", "lab-secret-key-4f9c2e"


@dataclass(frozen=True)
class S3Lab:
    url: str
    #: The server's own file API, through which tests see the buckets with no S3 client.
    _filer: httpx.Client

    @property
    def connection(self) -> dict[str, object]:
        extra = {"endpoint_url": self.url, "region_name": "us-east-1"}
        return {"conn_type": "aws", "login": KEY, "password": SECRET, "extra": extra}

    def bucket(self) -> str:
        """Make a bucket, and return its name."""
        name = f"b{uuid4().hex[:10]}"
        self._filer.post(f"{name}/").raise_for_status()
        return name

    def put(self, path: str, data: bytes) -> None:
        self._filer.put(quote(path), content=data).raise_for_status()

    def files(self, prefix: str) -> dict[str, bytes]:
        """All the objects below `bucket/prefix`, by their names there."""
        prefix, found = prefix.rstrip("/"), {}
        listing = self._filer.get(f"{quote(prefix)}/?limit=10000", headers={"Accept": "application/json"})
        for entry in (listing.json()["Entries"] or []) if listing.is_success else []:
            name = entry["FullPath"].rpartition("/")[2]
            if not entry["Mode"] >> 31:
                found[name] = self._filer.get(quote(f"{prefix}/{name}")).raise_for_status().content
            elif name != ".uploads":
                found |= {f"{name}/{key}": data for key, data in self.files(f"{prefix}/{name}").items()}
        return found


@contextmanager
def start_s3() -> Iterator[S3Lab]:
    with state_dir("s3") as state:
        identity = {"name": "lab", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        # With no right to make buckets, a write to a missing one fails, as it does on AWS.
        (state / "s3.json").write_text(json.dumps({"identities": [{**identity, "actions": ["Read", "Write", "List"]}]}))
        ports: dict[str, int] = {}
        for name in (f"{part}.port{api}" for part in ("master", "volume", "filer", "s3") for api in ("", ".grpc")):
            ports[name] = wait_until(lambda: (port := free_port()) not in ports.values() and port)
        options = {
            **ports,
            "dir": state,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 1000,
            "volume.minFreeSpace": 0,
            "filer.localSocket": state / "filer.sock",
            "s3": "true",
            "s3.config": state / "s3.json",
            "s3.localSocket": state / "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = ["setpriv", "--pdeathsig", "KILL", "weed", "server", *(f"-{k}={v}" for k, v in options.items())]
        env = {"PATH": os.environ["PATH"], "HOME": str(state), "AWS_EC2_METADATA_DISABLED": "true"}
        with (
            (state / "log").open("w") as log,
            subprocess.Popen(command, cwd=state, env=env, stdout=log, stderr=log) as server,
            httpx.Client(base_url=f"http://127.0.0.1:{ports['filer.port']}/buckets/", timeout=120) as filer,
        ):
            lab = S3Lab(f"http://127.0.0.1:{ports['s3.port']}", filer)

            def is_up() -> bool:
                assert server.poll() is None, (state / "log").read_text()
                with suppress(httpx.TransportError):
                    return httpx.get(f"{lab.url}/status").is_success
                return False

            try:
                wait_until(is_up, "SeaweedFS")
                yield lab
            finally:
                server.kill()


@pytest.fixture(scope="session")
def s3_lab() -> Iterator[S3Lab]:
    with start_s3() as lab:
        yield lab


@pytest.fixture(scope="session")
def dag_test_with_providers() -> Iterator[DagTester]:
    """As `dag_test`, with the Amazon and OpenLineage providers."""
    with start_dag_tester(PROVIDERS_ENV) as tester:
        yield tester
