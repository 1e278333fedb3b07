"""A `local` job that is looked at from another host."""

import os
import signal
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.exceptions import JobOnAnotherHost
from airflow_torchx.models.handle import app_id_of, new_key
from airflow_torchx.models.verdict import ABANDONED
from tests.bare import cluster, shell, submit, wait_for_line
from tests.labs import wait_until


def local_in(root, **cfg):
    return client_for(replace(cluster("local", **cfg), index_root=str(root)))


@pytest.fixture
def there(cached_disk, tmp_path):
    """A client whose jobs run under another host name, and take locks that the disk's client does not see."""
    python = tmp_path / "python"
    python.write_text(f"""#!/bin/sh\nexec unshare --uts sh -c 'hostname there; exec "$@"' sh {sys.executable} "$@"\n""")
    python.chmod(0o755)
    return local_in(cached_disk.server, python=str(python))


@pytest.fixture
def here(cached_disk):
    return local_in(cached_disk.client)


def test_it_is_adopted_and_watched_through_a_shared_folder(here, there, tmp_path):
    key, go, runs = new_key("test"), tmp_path / "go", tmp_path / "runs"
    role = shell(f"hostname >> {runs}; until [ -e {go} ]; do sleep 0.1; done; echo last; echo 7 > $TORCHX_RESULT_FILE")
    submit(there, role, key=key)
    job = submit(here, role, key=key)
    assert job.status().state.name == "RUNNING"
    go.touch()
    status = job.wait(120)
    assert (status.state.name, status.result, list(job.logs())) == ("SUCCEEDED", 7, ["last"])
    assert runs.read_text() == "there\n"


def test_it_is_seen_to_run_through_another_mount_on_its_own_host(here, cached_disk):
    job = Job(here, submit(local_in(cached_disk.server), shell("exec sleep 600")).handle)
    assert job.status().state.name == "RUNNING"
    job.cancel()


def test_a_cancel_returns_only_once_the_program_has_stopped(here, there):
    role = shell("trap 'sleep 2; exit' TERM; echo $$; echo ready; while :; do sleep 0.1; done")
    job = Job(here, submit(there, role).handle)
    wait_for_line(job, "ready")
    job.cancel()
    assert not psutil.pid_exists(int(next(job.logs())))
    assert job.status().state.name == "CANCELLED"


def test_it_is_lost_only_after_its_heartbeat_has_stopped(here, there, cached_disk):
    job = Job(here, submit(there, shell("echo ready; exec sleep 600")).handle)
    wait_for_line(job, "ready")
    leader = psutil.Process(int(job.status().scheduler_id))
    leader.send_signal(signal.SIGKILL)
    assert job.status().state.name == "RUNNING"
    long_ago = time.time() - ABANDONED - 1
    for path in cached_disk.server.glob("jobs/*/*"):
        os.utime(path, (long_ago, long_ago))
    assert wait_until(lambda: job.status().error)["kind"] == "lost"


def test_with_a_disk_of_its_own_the_other_host_is_named(tmp_path, monkeypatch):
    app_id = app_id_of("key")
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "there")
        host = local_in(tmp_path / "there").local_host_for(app_id)
    assert Path(tmp_path, "there/jobs", app_id).is_dir()
    local_in(tmp_path / "there").check_host(app_id, host)
    with pytest.raises(JobOnAnotherHost, match="is on another host, there,"):
        local_in(tmp_path / "here").check_host(app_id, host)
