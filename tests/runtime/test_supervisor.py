"""The leader and the supervisors as real processes, on the oldest Python that CI has."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from torchx.specs import AppState

from airflow_torchx import Recovery
from airflow_torchx.models.workspace import snapshot
from tests.bare import client, finish, python, role, shell, spec, submit, wait_for_line
from tests.labs import wait_until


@pytest.fixture
def local(node_python):
    return lambda **cfg: client("local", **{"python": node_python, "grace_period": 1, **cfg})


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def leader_of(job):
    return psutil.Process(int(job.status().scheduler_id))


def test_args_and_env_arrive_byte_for_byte_with_and_without_setup(local):
    odd = ["a b", "it's", '"q"', "$(id)", "`id`", "$$", "$HOME", "l1\r\nl2\n", "", "日本語", "\\", "-n", "*"]
    source = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['ODD']]))"
    for cluster in local(), local(setup="export ODD=overridden"):
        job, _ = finish(cluster, role("python", "-c", source, *odd, env={"ODD": "".join(odd).replace("$", "$$")}))
        assert json.loads(next(job.logs())) == [odd, "".join(odd)]


def test_setup_runs_before_the_entrypoint_is_looked_up(local, tmp_path):
    (tmp_path / "tool").write_text('#!/bin/sh\necho "found $# $TORCHX_REPLICA_ID"')
    (tmp_path / "tool").chmod(0o755)
    job, _ = finish(local(setup=f'echo "args: $#"\nPATH={tmp_path}:$PATH'), role("tool", "a"))
    assert list(job.logs()) == ["args: 0", "found 1 0"]


@pytest.mark.parametrize(
    ("cfg", "entrypoint", "more", "words"),
    [
        ({}, "no-such-program", {}, "'no-such-program' was not found"),
        ({"setup": "true"}, "no-such-program", {}, "no-such-program: not found"),
        ({"setup": "ls /no/such/module\necho went on"}, "true", {}, 'cfg["setup"] failed: ls /no/such/module'),
        ({}, "/etc/passwd", {}, "is not executable"),
        ({}, "true", {"workdir": "/no/such/folder"}, "/no/such/folder"),
        ({}, "true", {"checkpoint_dir": "/dev/null/x"}, "/dev/null/x"),
    ],
)
def test_a_program_that_cannot_start_says_why(local, cfg, entrypoint, more, words):
    _, status = finish(local(**cfg), role(entrypoint), **more)
    assert (status.state, status.error["replica"]) == (AppState.FAILED, 0)
    assert words in status.error["message"]


def test_a_relative_workdir_starts_in_the_workspace_and_relative_checkpoints_in_the_workdir(local, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/here").write_text("in the workspace")
    job, _ = finish(local(), role("cat", "here"), workspace=snapshot(tmp_path), workdir="src")
    assert list(job.logs()) == ["in the workspace"]
    saves = shell('cd / && touch "$TORCHX_CHECKPOINT_DIR/model"')
    _, status = finish(local(), saves, workdir=str(tmp_path), checkpoint_dir="saved")
    assert list(Path(status.checkpoint_dir).iterdir()) == [tmp_path / "saved/model"]


def test_a_job_may_have_more_replicas_than_the_leader_had_file_descriptors(local, node_python, tmp_path):
    cramped = tmp_path / "python"
    cramped.write_text(f'#!/bin/sh\nulimit -Sn 20\nexec {node_python} "$@"')
    cramped.chmod(0o755)
    job, status = finish(local(python=str(cramped)), shell("ulimit -Sn", replicas=12))
    assert (status.state, list(job.logs())) == (AppState.SUCCEEDED, ["20"])


def test_the_supervisors_python_may_be_named_from_home(local, node_python, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "python").symlink_to(shutil.which(node_python))
    assert finish(local(python="~/python"), role("true"))[1].state == AppState.SUCCEEDED


def test_no_descendant_outlives_its_replica(local):
    job, status = finish(local(), shell("(setsid sleep 600 & echo $!); sleep 600 & echo $!"))
    assert status.state == AppState.SUCCEEDED
    assert [alive(pid) for pid in job.logs()] == [False, False]


def test_a_program_that_ignores_sigterm_is_killed_after_the_grace_period(local):
    job = submit(local(), shell("trap '' TERM; setsid sleep 600 & echo $! $$ ready; wait"))
    wait_for_line(job, "ready")
    job.cancel()
    assert job.status().replicas[0]["exit_code"] == 137
    assert not any(map(alive, next(job.logs()).split()[:2]))


def test_a_killed_leader_leaves_a_lost_job_and_no_process(local):
    job = submit(local(), shell("echo $$ ready; sleep 600"))
    wait_for_line(job, "ready")
    leader_of(job).kill()
    assert job.wait(60).error["kind"] == "lost"
    assert not alive(next(job.logs()).split()[0])


def test_a_killed_supervisor_is_a_node_failure_and_leaves_no_process(local):
    job = submit(local(), shell("echo $$ $PPID ready; sleep 600", replicas=2))
    wait_for_line(job, "ready", replica=1)
    program, supervisor, _ = next(job.logs(replica=1)).split()
    os.kill(int(supervisor), signal.SIGKILL)
    error = job.wait(60).error
    assert (error["kind"], error["replica"], alive(program)) == ("node_failure", 1, False)


def test_a_spare_does_not_share_its_replica_with_the_program_of_a_killed_supervisor(local):
    job = submit(
        local(), shell("echo $$ $PPID ready; sleep 600", replicas=2, min_replicas=1, policy="HOT_SPARE", max_retries=1)
    )
    wait_for_line(job, "ready")
    program, supervisor, _ = next(job.logs()).split()
    os.kill(int(supervisor), signal.SIGKILL)
    wait_for_line(job, "ready", times=2)
    wait_until(lambda: not alive(program))
    assert alive(list(job.logs())[1].split()[0])
    job.cancel()


def test_a_second_leader_gives_way_and_watchers_do_not_take_each_other_for_the_job(local):
    cluster = local()
    job = submit(cluster, shell("echo ready; sleep 600"), key="once")
    wait_for_line(job, "ready")
    assert cluster.scheduler.submit(spec(shell("echo again")), "once") == job.status().scheduler_id
    job.cancel()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: job.status().state, range(500))) == {AppState.CANCELLED}
    assert list(job.logs()) == ["ready"]


def test_secrets_reach_the_program_and_no_log_error_or_result(local):
    source = """
        import json, os
        token = os.environ["TOKEN"]
        print(len(token), token)
        json.dump([token], open(os.environ["TORCHX_RESULT_FILE"], "w"))
        raise ValueError(token)
    """
    _, status = finish(local(), python(source), secret_env={"TOKEN": "hunter2${app_id}"})
    assert (status.error["message"], status.result) == ("ValueError: ***", ["***"])
    assert "16 ***" in status.to_dict()["logs"]["worker/0"]
    assert not any(b"hunter2" in path.read_bytes() for path in Path(status.job_dir).rglob("*.log"))


@pytest.mark.parametrize("secret", ["hunter2$$x", 'hunter2é"', "hunter2$é\n"])
def test_a_dry_run_masks_a_secret_among_the_args_however_the_plan_spells_it(local, secret):
    request = local().preview(spec(role("true", f"--token={secret}"), secrets=(secret,)), "key")
    assert '"--token=***"' in request


def test_a_huge_line_and_odd_bytes_are_kept_whole(local):
    _, status = finish(local(), python(r"import sys; sys.stdout.buffer.write(b'\0\xff' * 5_000_000)"))
    assert Path(status.job_dir, "replicas/worker.0/stdout.log").read_bytes() == b"\0\xff" * 5_000_000
    assert len(status.to_dict()["logs"]["worker/0"].encode()) <= 64 * 1024


def test_a_restart_keeps_the_checkpoints_and_the_logs_but_not_the_result(local):
    script = """
        echo "run $TORCHX_RESTART_COUNT"
        [ -e "$TORCHX_CHECKPOINT_DIR/step" ] && exit
        touch "$TORCHX_CHECKPOINT_DIR/step"; echo 1 >"$TORCHX_RESULT_FILE"; exit 3
    """
    job, status = finish(local(), shell(script, max_retries=1))
    assert (status.state, status.restarts, status.result) == (AppState.SUCCEEDED, 1, None)
    assert list(job.logs()) == ["run 0", "run 1"]


def test_the_checkpoint_signal_reaches_the_trainer_but_not_its_shell_or_its_loader(local, tmp_path):
    (tmp_path / "train.py").write_text(
        "import signal, subprocess, time\n"
        "loader = subprocess.Popen(['sleep', '600'])\n"
        "signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(0.2), print('saved', loader.poll()), exit(0)))\n"
        "time.sleep(600)\n"
    )
    recovery = Recovery(time_limit=1, checkpoint_lead=296)
    job, status = finish(local(time="00:05:00"), shell(f"python {tmp_path}/train.py; echo shell"), recovery=recovery)
    assert list(job.logs()) == ["saved None", "shell"]
    assert status.error["kind"] == "time_limit"


def test_a_stalled_program_shows_its_stacks(local):
    source = "import time\ndef stuck_here():\n    print('ready'); time.sleep(600)\nstuck_here()"
    job, status = finish(local(), python(source), recovery=Recovery(stall_timeout=3))
    assert status.error["kind"] == "stalled"
    assert any("stuck_here" in line for line in job.logs())


@pytest.mark.parametrize("target", ["$TORCHX_METRICS_FILE", "$TORCHX_CHECKPOINT_DIR/model"])
def test_a_metric_or_a_checkpoint_is_a_sign_of_life(local, target):
    script = f'while ((SECONDS < 7)); do echo "{{}}" >>"{target}"; sleep 0.2; done'
    assert finish(local(), shell(script), recovery=Recovery(stall_timeout=4))[1].state == AppState.SUCCEEDED


def test_time_spent_suspended_is_not_silence(local, tmp_path):
    script = f"until [ -e {tmp_path}/go ]; do echo tick; sleep 0.2; done"
    job = submit(local(), shell(script), recovery=Recovery(stall_timeout=5))
    wait_for_line(job, "tick")
    family = [leader_of(job), *leader_of(job).children(recursive=True)[:2]]
    for process in family:
        process.suspend()
    with pytest.raises(TimeoutError):
        job.wait(8)
    ticks = len(list(job.logs()))
    for process in family:
        process.resume()
    wait_until(lambda: len(list(job.logs())) > ticks + 5)
    (tmp_path / "go").touch()
    assert job.wait(60).state == AppState.SUCCEEDED


def test_a_supervisor_does_without_openssl_which_would_be_its_largest_part(local):
    job, _ = finish(local(), shell("grep -c libcrypto /proc/$PPID/maps; grep -c libc /proc/$PPID/maps"))
    openssl, libc = map(int, job.logs())
    assert (openssl, libc > 0) == (0, True)
