"""A job's secrets leave its folder once it cannot run again."""

import os
import signal
from pathlib import Path

from airflow_torchx.models.handle import app_id_of, new_key
from tests.bare import client, shell, submit, wait_for_line
from tests.labs import wait_until

SECRET = "hunter2-of-the-job"
WITH_SECRET = {"secret_env": {"TOKEN": SECRET}, "files": {"config": SECRET}}


def holders(root):
    """Return the names of the files that hold the secret."""
    found = set()
    for folder, _, names in os.walk(root):
        for name in names:
            try:
                found |= {name} if SECRET.encode() in Path(folder, name).read_bytes() else set()
            except FileNotFoundError:
                continue
    return found


def test_a_job_that_nobody_watches_deletes_them_itself(tmp_path):
    key = new_key("test")
    submit(client("local", job_root=str(tmp_path), setup="true"), shell("true"), key=key, **WITH_SECRET)
    wait_until(lambda: not holders(tmp_path), "the secrets to go")
    assert (tmp_path / "jobs" / app_id_of(key) / "replicas/worker.0").is_dir()


def test_those_of_a_job_whose_leader_was_killed_go_when_its_end_is_seen(tmp_path):
    local = client("local", job_root=str(tmp_path), setup="true")
    job = submit(local, shell("echo ready; exec sleep 600"), **WITH_SECRET)
    wait_for_line(job, "ready")
    assert {"plan.json", "config"} <= holders(tmp_path)
    os.kill(int(job.status().scheduler_id), signal.SIGKILL)
    assert job.wait(120).error["kind"] == "lost"
    assert not holders(tmp_path)
