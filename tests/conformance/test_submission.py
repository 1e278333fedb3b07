"""One key makes one job, which can be followed while it runs."""

import json
import sys
from dataclasses import replace
from uuid import uuid4

import pytest
from torchx.specs import AppDef, AppState

from tests.labs import run, wait_until


def test_a_key_gives_the_same_job_before_and_after_it_ends(cluster, marks):
    key, role = uuid4().hex, cluster.role("succeed", marks)
    first = cluster.submit(role, key=key)
    assert cluster.submit(role, key=key).handle == first.handle
    ended = first.wait(timeout=300)
    again = cluster.run(role, key=key)
    assert (again.state, again.scheduler_id, again.result) == (AppState.SUCCEEDED, ended.scheduler_id, None)
    assert marks["runs"] == 1


@pytest.mark.slow
def test_processes_that_submit_a_key_at_once_get_one_job(cluster, marks):
    output = run(sys.executable, "-m", "tests.conformance.client", "race", uuid4().hex, marks)
    (handle,) = set(json.loads(output.splitlines()[-1]))
    assert cluster.hook.job(handle).wait(timeout=300).state == AppState.SUCCEEDED
    assert marks["runs"] == 1


def test_one_batch_tells_jobs_apart_and_logs_are_live(cluster, marks):
    talking = cluster.submit(cluster.role("talk", marks))
    failed = cluster.run(cluster.role("no_such_action", marks))
    runner = cluster.hook.get_runner()
    succeeded = runner.run(AppDef("conformance", [cluster.role("succeed", marks)]), cluster.scheduler)
    assert runner.wait(succeeded, wait_interval=0.5).state == AppState.SUCCEEDED

    wait_until(lambda: talking.status().state == AppState.RUNNING, "the job to run")
    lines = iter(runner.log_lines(talking.handle, "worker", 0, should_tail=True))
    assert next(lines) == "first\n"
    expected = {talking.handle: AppState.RUNNING, failed.handle: AppState.FAILED, succeeded: AppState.SUCCEEDED}
    assert {handle: status.state for handle, status in cluster.hook.statuses(list(expected)).items()} == expected
    marks.add("go on")
    assert list(lines) == ["last\n"]


def test_a_job_that_never_was_is_not_found(cluster):
    assert cluster.hook.get_runner().status(f"{cluster.scheduler}://airflow/never-tx{'0' * 20}") is None


def test_a_dry_run_queues_nothing_and_shows_no_secret(cluster, marks):
    def listed():
        return {app.app_id for app in cluster.hook.get_runner().list(cluster.scheduler)}

    before = listed()
    role = cluster.role("succeed", marks, env={"HF_TOKEN": "hf_not_for_the_log"})
    request = cluster.hook.dryrun(AppDef("conformance", [role]))
    assert "probe.py" in request
    assert "hf_not_for_the_log" not in request
    assert listed() <= before


def test_a_job_starts_in_its_own_copy_of_the_workspace_as_it_was_at_submission(cluster, tmp_path):
    files = {
        "bin/run me": '#!/bin/sh\nfind . -type f | sort; cat data; echo changed > data; echo > "left behind"\n',
        "data": "original\n",
        ".torchxignore": "*.ckpt\n",
        "big.ckpt": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/run me").chmod(0o755)
    role = replace(cluster.role(), entrypoint="bin/run me", args=[])

    first = cluster.run(role, workspace=tmp_path)
    second = cluster.submit(role, workspace=tmp_path)
    assert (tmp_path / "data").read_text() == "original\n"
    (tmp_path / "data").write_text("edited\n")
    for status in (first, second.wait(timeout=300)):
        lines = status.to_dict()["logs"]["worker/0"].splitlines()
        assert [line for line in lines if "ignore" not in line] == ["./bin/run me", "./data", "original"]
