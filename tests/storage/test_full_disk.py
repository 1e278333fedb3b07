"""A disk that fills up, before a job or while it runs."""

import json
import re
import time

import psutil
import pytest

from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.exceptions import DiskFull, InvalidJob
from airflow_torchx.models.handle import Handle, new_key
from airflow_torchx.runtime import record_writer, remote_ops
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.replica.output import LogFiles
from tests.bare import client, finish, shell, submit, wait_for_line


@pytest.fixture
def local(small_disk):
    return client("local", job_root=str(small_disk.path))


@pytest.mark.parametrize(("code", "state"), [(0, "SUCCEEDED"), (3, "FAILED")])
def test_the_outcome_is_true_and_the_task_log_says_what_was_lost(small_disk, local, tmp_path, code, state):
    go = tmp_path / "go"
    job = submit(local, shell(f"echo ready; until [ -e {go} ]; do sleep 0.1; done; seq 20000; exit {code}"))
    wait_for_line(job, "ready")
    with small_disk.full():
        go.touch()
        updates = list(follow(local, Watch(Handle.parse(job.handle).app_id), 120))
    status = updates[-1].status
    assert (status.state.name, status.replicas[0]["exit_code"]) == (state, code)
    task_log = "\n".join(line for update in updates for line in update.lines)
    assert re.search(r"bytes of worker/0's output were lost: .*No space left", task_log)


def test_a_cancel_works(small_disk, local):
    job = submit(local, shell("echo $$; echo ready; exec sleep 600"))
    wait_for_line(job, "ready")
    with small_disk.full():
        job.cancel()
        assert job.status().state.name == "CANCELLED"
    assert not psutil.pid_exists(int(next(job.logs())))


def test_a_submission_fails_at_once_and_works_when_there_is_room(small_disk, local):
    key, began = new_key("test"), time.monotonic()
    with small_disk.full(), pytest.raises(DiskFull, match=f"{small_disk.path}.*`airflow torchx gc`") as raised:
        submit(local, shell("true"), key=key)
    assert not isinstance(raised.value, InvalidJob)
    assert time.monotonic() - began < local.cluster.options.outage_limit
    assert finish(local, shell("true"), key=key)[1].state.name == "SUCCEEDED"


@pytest.mark.parametrize(("lines", "loses"), [(1000, False), (300_000, True)])
def test_writing_resumes_and_each_byte_arrives_or_is_counted(small_disk, lines, loses):
    folder = JobFolder(str(small_disk.path))
    logs = LogFiles(folder, "w/0")
    with small_disk.full():
        for _ in range(lines // 100):
            logs.write("stdout", b"123456789\n" * 100)
        logs.flush()
    logs.flush()
    logs.write("stdout", b"after\n")
    notice = logs.close()
    text = (small_disk.path / "replicas/w.0/combined.log").read_text()
    lost = sum(int(size.replace(",", "")) for size in re.findall(r"([\d,]+) bytes of output were lost here", text))
    assert text.count("123456789\n") * 10 + lost == lines * 10
    assert text.endswith("after\n")
    assert (lost > 0, notice is not None) == (loses, loses)


def test_a_result_that_finds_no_room_fails_the_job_and_says_so(small_disk, monkeypatch):
    monkeypatch.setattr(record_writer.time, "sleep", lambda _: None)
    folder = JobFolder(str(small_disk.path))
    remote_ops.write(folder.reserves())
    with small_disk.full():
        record_writer.RecordWriter(folder).save({"ended": True, "error": None, "result": "x" * 500_000, "events": []})
    saved = json.loads((small_disk.path / "status.json").read_text())
    assert re.search("result could not be stored: .*No space left", saved["error"]["message"])
