"""Sweeps on the local scheduler."""

import json
import os
from contextlib import suppress
from pathlib import Path

import psutil
from torchx.specs import AppState

from airflow_torchx import Recovery
from airflow_torchx.hooks import TorchXHook
from tests.labs import wait_until

ODD = "a 'b' \"c\" $(touch evaluated) $$ ${app_id} ${item} \\n\nü\u2028"


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def test_an_item_arrives_as_text_or_json_and_is_never_expanded(sweep, tmp_path):
    items = [ODD, "", "1", 0.1, None, True, [1, "ü"], {"lr": 1e-5}]
    job = sweep(
        """printf '%s|' "$1" "$2" "$TORCHX_ITEM" "$FROM_ENV" >seen.$TORCHX_ITEM_INDEX""",
        *("${item}", "$${item}$"),
        env={"FROM_ENV": "${item}"},
        each=items,
        num_replicas=3,
    )
    status = job.wait(120)
    assert (status.state, status.result, status.items) == (AppState.SUCCEEDED, [None] * 8, [])
    for index, text in enumerate([ODD, "", "1", "0.1", "null", "true", '[1, "ü"]', '{"lr": 1e-05}']):
        assert (tmp_path / f"seen.{index}").read_text() == f"{text}|${text}$|{text}|{text}|"
    assert [item.value for item in job.items()] == items
    assert not (tmp_path / "evaluated").exists()


def test_an_item_has_its_own_files_and_leaves_none_that_is_empty(sweep, tmp_path):
    job = sweep(
        """
        : >>"$TORCHX_METRICS_FILE"
        [ "$1" = quiet ] && exit
        echo "$1 knows $SECRET"; printf 'no line end'
        echo "$1" >"$2/model"
        echo "{\\"$1\\": \\"$SECRET\\"}" >"$TORCHX_RESULT_FILE"
        """,
        *("${item.name}", "${checkpoint_dir}"),
        each=[{"name": "a", "key": "hunter2"}, {"name": "quiet"}, {"name": "b"}],
        secret_env={"SECRET": "hunter2"},
    )
    status = job.wait(120)
    assert status.result == [{"a": "***"}, None, {"b": "***"}]
    assert list(job.logs(item=2)) == ["b knows ***", "no line end"]
    assert list(job.logs(stream="stdout"))[1:3] == ["[item 0] no line end", "[item 2] b knows ***"]
    checkpoints = Path(status.checkpoint_dir)
    assert sorted(str(path.relative_to(checkpoints)) for path in checkpoints.rglob("*")) == [
        "0",
        "0/model",
        "2",
        "2/model",
    ]
    assert sorted(os.listdir(f"{status.job_dir}/items")) == ["0.log", "2.log", "arguments.jsonl", "states.jsonl"]
    assert not [path for path in (tmp_path / "root").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


FLAKY = """
    echo "$1" >>ran
    case $1 in
    bad) [ -e mended ] || { echo "ValueError: no good" >&2; exit 3; } ;;
    torn) [ -e mended ] || { echo "{" >"$TORCHX_RESULT_FILE"; exit; } ;;
    esac
    echo "ran $1"; echo "\\"$1\\"" >"$TORCHX_RESULT_FILE"
"""


def test_failures_stop_nothing_and_the_next_job_runs_only_them(sweep, tmp_path):
    items = ["a", "bad", "b", "torn", "c"]
    status = sweep(FLAKY, "${item}", each=items, allow_failures=1).wait(120)
    assert (status.state, status.result) == (AppState.FAILED, ["a", None, "b", None, "c"])
    assert (status.error["message"].split(":")[0], status.error["exit_code"]) == ("item 1", 3)
    assert [(each["index"], each["state"], each["exit_code"]) for each in status.items] == [
        (1, "FAILED", 3),
        (3, "FAILED", 0),
    ]
    assert "is not JSON" in status.items[1]["message"]

    allowed = sweep(FLAKY, "${item}", each=items, allow_failures=2).wait(120)
    assert (allowed.state, allowed.error, len(allowed.items)) == (AppState.SUCCEEDED, None, 2)

    (tmp_path / "mended").touch()
    last = sweep(FLAKY, "${item}", each=items)
    assert last.wait(120).result == items
    assert lines(tmp_path / "ran") == [*items, "bad", "torn", "bad", "torn"]
    assert list(last.logs(item=0)) == ["ran a"]

    assert sweep(FLAKY, "${item}", each=items).wait(120).result == items
    assert len(lines(tmp_path / "ran")) == 9


def test_a_changed_item_gets_neither_the_result_nor_the_checkpoints_of_the_old_one(sweep):
    script = 'echo "$1" >>"$TORCHX_CHECKPOINT_DIR/seen"; echo "[$(paste -sd, "$TORCHX_CHECKPOINT_DIR/seen")]" >"$2"'
    assert sweep(script, "${item}", "${result_file}", each=[1, 2, 3]).wait(120).result == [[1], [2], [3]]
    assert sweep(script, "${item}", "${result_file}", each=[1, 5]).wait(120).result == [[1], [5]]


def test_max_restarts_reruns_only_the_item_that_failed(sweep, tmp_path):
    script = 'echo "$1.$TORCHX_RESTART_COUNT" >>ran; [ "$TORCHX_RESTART_COUNT" -ge "$1" ]'
    status = sweep(script, "${item}", each=[0, 1, 2], max_restarts=1).wait(120)
    assert lines(tmp_path / "ran") == ["0.0", "1.0", "1.1", "2.0", "2.1"]
    assert ([each["index"] for each in status.items], status.restarts) == ([2], 2)


def test_an_item_that_saves_and_exits_0_has_not_succeeded_but_one_that_was_not_asked_has(sweep, tmp_path):
    (tmp_path / "saver.py").write_text(
        "import os, signal, sys, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: (open('saved', 'w'), sys.exit(0)))\n"
        "open(os.environ['TORCHX_RESULT_FILE'], 'w').write('\"partial\"')\n"
        "time.sleep(600)\n"
    )
    script = """
        case $1 in
        saver) exec python3 saver.py ;;
        deaf) until [ -e saved ]; do sleep 0.1; done; sleep 1 ;;
        esac
        echo '"whole"' >"$TORCHX_RESULT_FILE"
    """
    limited = TorchXHook(scheduler="local", cfg={"job_root": str(tmp_path / "root"), "time": "00:02:00"})
    recovery = Recovery(time_limit=1, checkpoint_lead=105)
    status = sweep(
        script, "${item}", each=["saver", "deaf", "late"], num_replicas=2, recovery=recovery, hook=limited
    ).wait(180)
    assert (status.error["kind"], status.result) == ("time_limit", [None, "whole", None])
    assert [(each["index"], each["state"], each["exit_code"]) for each in status.items] == [
        (0, "CANCELLED", 0),
        (2, "PENDING", None),
    ]


def test_progress_is_told_while_it_runs_and_a_killed_leader_forgets_no_success(sweep, tmp_path):
    script = 'echo "$1" >>ran; [ "$1" != bad ] || exit 1; [ "$1" != slow ] || [ -e again ] || sleep 600'
    items = ["a", "bad", "slow", "b"]
    job = sweep(script, "${item}", each=items)
    wanted = {"total": 4, "done": 1, "running": 1, "failed": 1, "waiting": 1}
    wait_until(lambda: job.status().progress.items() >= wanted.items() and "slow" in lines(tmp_path / "ran"))
    assert job.status().progress["seconds_left"] is not None
    wait_until(lambda: [item.state for item in job.items()] == ["SUCCEEDED", "FAILED", "RUNNING", "PENDING"])

    leader = psutil.Process(int(job.status().scheduler_id))
    leader.suspend()
    for process in (*reversed(leader.children(recursive=True)), leader):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.cancel()
    assert (job.status().progress["running"], job.status().items) == (0, None)
    (tmp_path / "again").touch()
    sweep(script, "${item}", each=items).wait(120)
    assert lines(tmp_path / "ran")[3:] == ["slow", "b", "bad"]


def test_the_others_take_the_item_of_a_replica_that_is_lost(sweep):
    script = 'if [ "$1" = 1 ] && mkdir once; then kill -KILL $PPID; sleep 600; fi; echo "$1" >"$TORCHX_RESULT_FILE"'
    status = sweep(script, "${item}", each=range(4), num_replicas=2, min_replicas=1).wait(120)
    assert (status.state, status.result) == (AppState.SUCCEEDED, [0, 1, 2, 3])


def test_results_over_the_limit_stay_on_the_cluster(sweep):
    job = sweep(
        """[ $1 = 0 ] || printf '"%0*d"' $1 0 >"$TORCHX_RESULT_FILE" """, "${item}", each=[600_000, 0, 600_000, 1]
    )
    status = job.wait(120)
    path = Path(status.job_dir, "items/results.json")
    assert (status.state, status.result) == (AppState.SUCCEEDED, None)
    assert str(path) in status.events[-1]["text"]
    assert json.loads(path.read_text()) == ["0" * 600_000, None, "0" * 600_000, "0"]
    assert [(item.result, item.result_omitted) for item in job.items()[2:]] == [(None, True), ("0", False)]


def test_items_start_once_the_node_check_has_passed(sweep, tmp_path):
    cfg = {"job_root": str(tmp_path / "root"), "node_check": f"touch {tmp_path}/checked"}
    status = sweep("[ -e checked ]", each=[1, 2], hook=TorchXHook(scheduler="local", cfg=cfg)).wait(120)
    assert status.state == AppState.SUCCEEDED
