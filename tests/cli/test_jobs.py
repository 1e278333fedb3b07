"""`status`, `logs`, `cancel`, `list` and `gc`, on real local jobs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from torchx.specs import AppDef, Role

from airflow_torchx._compat.database import TaskRow
from airflow_torchx.client import native
from airflow_torchx.hooks import TorchXHook
from tests.labs import wait_until

FAILS = """
import sys, time
print("out ${replica_id}", flush=True)
print("err ${replica_id}", file=sys.stderr, flush=True)
if ${replica_id} == 1:
    raise ValueError("bad batch")
time.sleep(600)
"""


def submit(code, replicas=1):
    role = Role("worker", image="", entrypoint=sys.executable, args=["-c", code], num_replicas=replicas)
    return TorchXHook("cluster").submit(AppDef("cli", [role]))


def test_a_failed_job_shows_its_cause_and_each_replicas_streams(torchx):
    job = submit(FAILS, replicas=2)
    job.wait(120)
    shown = torchx("status", job.handle)
    assert shown.error is None
    assert "State:        FAILED\nCause:        worker/1 on " in shown.out
    assert shown.out.endswith("ValueError: bad batch\n")
    assert torchx("status", job.handle, "-o", "json").json["error"]["replica"] == 1
    assert torchx("logs", job.handle, "--replica", "1", "--stream", "stdout").out == "out 1\n"
    assert torchx("logs", job.handle, "--role", "worker", "--replica", "1", "--regex", "^err").out == "err 1\n"
    assert "has no replica worker/2" in torchx("logs", job.handle, "--replica", "2").error
    assert "is not a regular expression" in torchx("logs", job.handle, "--regex", "(").error
    assert torchx("cancel", job.handle).out.endswith("had already ended: FAILED\n")


def test_following_goes_on_until_the_job_ends(torchx):
    job = submit("import time; print('first', flush=True); time.sleep(1.5); print('last')")
    assert torchx("logs", job.handle, "--follow").out == "first\nlast\n"


def test_a_job_is_listed_cancelled_and_only_then_collected(torchx):
    assert torchx("list").out == "No jobs.\n"
    job = submit("import time; time.sleep(600)")
    folder = Path(job.status().job_dir)
    (listed,) = torchx("list", "-o", "json").json
    assert (listed["handle"], listed["state"], listed["dag_id"]) == (job.handle, "RUNNING", None)
    assert torchx("list", "--orphans").out == "No orphans.\n"
    assert torchx("gc", "--older-than", "0.001s", "--delete", "-o", "json").json == []

    assert torchx("cancel", job.handle).out == f"{job.handle} has ended: CANCELLED\n"
    assert torchx("gc").out == "Nothing has been unused for 30d.\n"
    shown = torchx("gc", "--older-than", "0.001s").out
    assert str(folder) in shown
    assert "Nothing was deleted" in shown
    assert folder.exists()
    assert "Deleted" in torchx("gc", "--older-than", "0.001s", "--delete").out
    assert not folder.exists()


def test_cancelling_a_lost_job_lets_gc_take_it(torchx):
    job = submit("import time; print('started', flush=True); time.sleep(600)")
    wait_until(lambda: any(job.logs(regex="started")))
    os.kill(int(job.status().scheduler_id), signal.SIGKILL)
    job.wait(120)
    assert torchx("gc", "--older-than", "0.001s", "-o", "json").json == []
    assert torchx("cancel", job.handle).out.endswith("had already ended: FAILED\n")
    assert job.status().error["kind"] == "lost"
    assert job.status().job_dir in torchx("gc", "--older-than", "0.001s").out


def test_status_waits_for_an_ending_that_is_in_doubt(torchx, monkeypatch):
    job = submit("raise SystemExit(3)")
    job.wait(120)
    judge = native.judge
    monkeypatch.setattr(native, "judge", lambda *args: judge(*args)._replace(confirm_for=0.5))
    done = torchx("status", job.handle, "-o", "json")
    assert (done.json["state"], done.json["error"]["exit_code"]) == ("FAILED", 3)
    assert "making sure of this" in done.err


@pytest.mark.parametrize("regex", ["(", "a{99999999999}"])
def test_a_bad_regex_gets_one_line(torchx, regex):
    job = submit("pass")
    assert "is not a regular expression" in torchx("logs", job.handle, "--regex", regex).error
    job.wait(120)


def test_a_task_whose_state_cannot_be_read_is_reported_and_keeps_its_job(torchx, monkeypatch):
    manifest = Path(submit("pass").wait(120).job_dir, "manifest.json")
    labels = {"dag_id": "nightly", "run_id": "monday", "task_id": "train", "map_index": "2"}
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "labels": labels}))
    monkeypatch.setattr(
        "airflow_torchx.cli.submitting_tasks.look_up", lambda task: TaskRow("success", None, "Too\nnew")
    )
    listed = torchx("list")
    assert "train[2]" in listed.out
    assert listed.err == "Warning: the jobs of nightly.train[2] of monday count as needed. Too new\n"
    assert torchx("gc", "--older-than", "0.001s", "-o", "json").json == []
    monkeypatch.setattr("airflow_torchx.cli.submitting_tasks.look_up", lambda task: TaskRow("success", None))
    assert str(manifest.parent) in torchx("gc", "--older-than", "0.001s").out


@pytest.mark.parametrize("command", ["status", "logs", "cancel"])
@pytest.mark.parametrize(
    ("handle", "complaint"),
    [
        ("nonsense\nin two lines", "is not a job handle"),
        ("local://airflow/job-tx0123456789abcdef0123", "is not known to local"),
        ("local://airflow/..", "is not known to local"),
        ("slrum://airflow/1", "slrum"),
    ],
)
def test_a_bad_handle_gets_one_line(torchx, tmp_path, command, handle, complaint):
    done = torchx(command, handle)
    assert complaint in done.error
    assert "\n" not in done.error
    assert not done.out
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        (["list", "--conn-id", "missing"], "'missing' was not found"),
        (["list", "--cfg", "job_root"], "write KEY=VALUE"),
        (["list", "--cfg", "job_rot=/x"], "job_root"),
        (["gc", "--older-than", "30"], "has no unit"),
        (["gc", "--older-than", "6m"], "minutes or months"),
        (["gc", "--older-than", "soon"], "is not a duration"),
    ],
)
def test_a_bad_option_is_refused(torchx, argv, complaint):
    assert complaint in torchx(*argv).error


@pytest.mark.slow
def test_the_real_command_exits_non_zero_with_no_traceback_and_keeps_warnings_off_stdout(connect):
    connect({"conn_type": "torchx", "password": "abc", "extra": {"scheduler": "local"}})  # Too short to mask.
    command = ["airflow", "torchx", "logs", "local://airflow/nothing", "--conn-id", "cluster"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "too short" in done.stderr
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Error: local://airflow/nothing is not known to local")
