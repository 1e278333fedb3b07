"""One job of two roles: what it sees, and what can be learned of it afterwards."""

import json
import sys
from types import SimpleNamespace

import pytest
from torchx.schedulers.api import Stream
from torchx.specs import AppState, Resource

from tests.conformance.harness import Marks
from tests.labs import run

ODD_TEXT = [
    *("", " ", ":", "0,1,2", "-x", "*", "~", "a\\b", "line\nbreak\r\n", 'it\'s "quoted"', '{"a": [1, 2]}'),
    *("$HOME", "${HOME}", "$(echo run)", "`echo run`", "; exit 1", "%j %J", "#SBATCH", "naïve 模型 🙂"),
]
MACROS = ["${app_id}", "${replica_id}", "${rank0_env}", "${checkpoint_dir}", "${result_file}", "$$"]
READER = "log reader"


@pytest.fixture(scope="module")
def done(cluster, tmp_path_factory):
    marks = Marks(tmp_path_factory.mktemp("marks"))
    env = {"OVERRIDDEN": "role", **{f"ODD_{index}": text for index, text in enumerate(ODD_TEXT)}}
    job = cluster.submit(
        cluster.role("look_around", marks, "trainer", *ODD_TEXT, name="trainer", num_replicas=2, env=env),
        cluster.role("look_around", marks, READER, *MACROS, name=READER, resource=Resource(cpu=1, gpu=0, memMB=128)),
    )
    status = job.wait(timeout=300)
    assert status.state == AppState.SUCCEEDED, status
    return SimpleNamespace(job=job, pushed=status.to_dict(), seen_by=marks.seen_by)


def test_usage_is_measured(done):
    usage = done.pushed["usage"]
    assert usage["cpu_hours"] * 3600 >= 3 * usage["run_seconds"] - 0.1 > 0
    assert (usage["queued_seconds"] >= 0, usage["cpu_utilization"] > 0, usage["peak_memory_mb"] > 1) == (True,) * 3
    assert (usage["lost_seconds"], usage["gpu_hours"], usage["gpu_utilization"], usage["cost"]) == (0, 0, None, None)


def test_args_and_env_arrive_byte_for_byte(done):
    seen = done.seen_by("trainer", 1)
    assert seen["args"] == ODD_TEXT
    assert [seen["env"][f"ODD_{index}"] for index in range(len(ODD_TEXT))] == ODD_TEXT


def test_only_macros_are_replaced(done):
    seen = done.seen_by(READER, 0)
    app_id = done.job.handle.rpartition("/")[2]
    folder, result_file = seen["env"]["TORCHX_CHECKPOINT_DIR"], seen["env"]["TORCHX_RESULT_FILE"]
    assert seen["args"] == [app_id, "0", "TORCHX_RANK0_HOST", folder, result_file, "$"]


def test_each_replica_is_told_who_it_is(done):
    for role, replica, count in [("trainer", 0, 2), ("trainer", 1, 2), (READER, 0, 1)]:
        env = done.seen_by(role, replica)["env"]
        assert (env["TORCHX_REPLICA_ID"], env["TORCHX_NUM_REPLICAS"]) == (str(replica), str(count))
        assert env["TORCHX_JOB_ID"] == done.job.handle
        assert env["TORCHX_CHECKPOINT_DIR"] == done.pushed["checkpoint_dir"]
        assert env["TORCHX_METRICS_FILE"]


def test_env_is_the_roles_over_the_connections_and_never_airflows(done):
    env = done.seen_by("trainer", 0)["env"]
    assert (env["FROM_CONNECTION"], env["OVERRIDDEN"]) == ("connection", "role")
    assert "ODD_1" not in done.seen_by(READER, 0)["env"]
    assert not [name for name in env if name.startswith("AIRFLOW") and not name.startswith("AIRFLOW_CTX_")]


def test_replicas_meet_at_rank_0_and_the_first_result_counts(done):
    assert done.pushed["result"] == {"replica": 0, "heard": "hello from 1"}


def test_the_status_is_plain_json_with_every_key(cluster, done):
    pushed = done.pushed
    assert json.loads(json.dumps(pushed)) == pushed
    assert pushed["handle"].startswith(f"{cluster.scheduler}://")
    assert (pushed["state"], pushed["error"], len(pushed["attempts"])) == ("SUCCEEDED", None, 1)
    assert all(isinstance(pushed[key], str) for key in ("scheduler_id", "job_dir", "checkpoint_dir"))
    assert pushed["replicas"] == [
        {"role": role, "replica": n, "host": done.seen_by(role, n)["host"], "state": "SUCCEEDED", "exit_code": 0}
        for role, n in [("trainer", 0), ("trainer", 1), (READER, 0)]
    ]


def test_each_replica_has_its_own_log(done):
    expected = {*(f"out {number} of trainer/1" for number in range(5)), "err of trainer/1"}
    assert {line.rstrip("\n") for line in done.job.logs("trainer", 1)} == expected
    assert set(done.pushed["logs"]["trainer/1"].splitlines()) == expected


def test_any_bytes_in_a_log_can_be_stored(done):
    tail = done.pushed["logs"][f"{READER}/0"]
    assert "no newline" in tail
    assert b"\0" not in tail.encode()


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"streams": Stream.STDOUT}, [f"out {number} of trainer/0\n" for number in range(5)]),
        ({"streams": Stream.STDERR}, ["err of trainer/0\n"]),
        ({"regex": "out [13]"}, ["out 1 of trainer/0\n", "out 3 of trainer/0\n"]),
    ],
    ids=["stdout", "stderr", "regex"],
)
def test_the_runner_selects_log_lines(cluster, done, selection, expected):
    assert list(cluster.hook.get_runner().log_lines(done.job.handle, "trainer", 0, **selection)) == expected


def test_the_runner_describes_and_lists_the_job(cluster, done):
    runner = cluster.hook.get_runner()
    status = runner.status(done.job.handle)
    assert status.state == AppState.SUCCEEDED
    assert {role.role: len(role.replicas) for role in status.roles} == {"trainer": 2, READER: 1}
    listed = {app.app_id: app.state for app in runner.list(cluster.scheduler)}
    assert listed[done.job.handle.rpartition("/")[2]] == AppState.SUCCEEDED


def test_another_process_in_another_folder_finds_the_same_outcome(done, tmp_path):
    output = run(sys.executable, "-m", "tests.conformance.client", "status", done.job.handle, cwd=tmp_path)
    assert json.loads(output.splitlines()[-1]) == done.pushed


def test_cancelling_an_ended_job_changes_nothing(cluster, done):
    done.job.cancel()
    assert cluster.hook.job(done.job.handle).status().to_dict() == done.pushed
