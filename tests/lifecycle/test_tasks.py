"""What happens to a job when something happens to its task, or to it. The slowest tests come first."""

import json
import os
import stat
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from tests.lifecycle.scene import PATIENCE, Program, until

pytestmark = [pytest.mark.services, pytest.mark.slurm, pytest.mark.slow]

both_modes = pytest.mark.parametrize("mode", ["blocking", "deferred"])
every_kind = pytest.mark.parametrize("mode", ["blocking", "deferred", "mapped_deferred", "sensor_deferred"])
TIMED_OUT = 'echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2; exit 1'


def test_a_forgotten_job_is_cancelled_before_a_new_one_takes_its_place(scene):
    scene.start("recovering", "deferred")
    scene.print_up_to(300)
    scene.wait_for_log(r"line 300\.")
    ((first, _),) = scene.jobs()
    scene.hide(first)
    scene.wait_for_run(2)
    scene.wait_for_log(r"(?s)trigger \S+ \(ID \d+\) starting.*trigger \S+ \(ID \d+\) starting")
    scene.exit()
    assert scene.outcome() == "success"
    assert [mark[0] for mark in scene.marks] == ["start", "end", "start", "end"]
    assert [attempt["kind"] for attempt in scene.task.xcom("attempts")] == ["lost", None]
    assert len(set(scene.runs)) == 1
    assert scene.shown() == [*range(1, 301)] * 2


def test_each_line_shows_once_and_in_order_across_five_deferrals(scene):
    scene.start("restless", "deferred")
    for deferral in range(1, 6):
        until(lambda least=deferral: scene.task.written(1).count("Pausing task as DEFERRED") >= least)
        scene.print_up_to(200 * deferral)
    scene.exit()
    assert scene.outcome() == "success"
    assert scene.shown() == [*range(1, 1001)]


@every_kind
def test_a_run_that_times_out_cancels_its_job(scene, mode):
    scene.start("hurried", mode)
    scene.airflow.sql("update dag_run set start_date = now() - interval '2 hours' where run_id = %s", scene.run.run_id)
    assert scene.run.wait() == "failed"
    scene.wait_until_cancelled()


@every_kind
def test_execution_timeout_cancels_the_job_and_fails_the_task(scene, mode):
    scene.trigger("timed", mode)
    assert scene.outcome() == "failed"
    assert "AirflowTaskTimeout" in scene.task.log()
    assert "this worker takes over" not in scene.task.log()  # The trigger kept the time, and not Airflow's backstop.
    assert scene.states() == ["CANCELLED"]
    assert scene.task.xcom("state") == "CANCELLED"


def test_a_job_that_its_trigger_cancelled_has_timed_out_even_if_the_event_is_lost(scene):
    assert scene.trigger("mute", "deferred").outcome() == "failed"
    assert (scene.task.info["try_number"], scene.states()) == (1, ["CANCELLED"])
    assert "AirflowTaskTimeout" in scene.task.log()


def test_a_job_that_was_cancelled_at_the_timeout_is_retried(scene):
    scene.trigger("timed_retrying", "deferred")
    until(lambda: len(scene.jobs()) == 2)
    assert scene.states()[0] == "CANCELLED"
    scene.wait_for_log("trigger .* starting", 2)
    scene.task.mark("failed")
    until(lambda: scene.states() == ["CANCELLED"] * 2)


def test_a_deferral_does_not_set_the_clock_back(scene):
    assert scene.trigger("overdue", "deferred").outcome() == "failed"
    assert "AirflowTaskTimeout" in scene.task.log()
    assert scene.task.log().count("Pausing task as DEFERRED") <= 8  # Each lasts 10 s or more, of the task's 75.
    assert scene.states() == ["CANCELLED"]


@pytest.mark.parametrize("mode", ["blocking", "deferred", "mapped_deferred"])
def test_clearing_cancels_the_job_and_submits_a_new_one(scene, mode):
    scene.start("retrying", mode)
    scene.task.clear()
    scene.wait_for_run(2)
    scene.exit()
    assert scene.outcome(2) == "success"
    assert scene.states() == ["CANCELLED", "COMPLETED"]
    assert [mark[0] for mark in scene.marks] == ["start", "end", "start", "end"]
    assert len(set(scene.runs)) == 2


def test_clearing_a_task_that_has_come_back_to_a_worker_submits_a_new_job_too(scene):
    scene.trigger("newer", "deferred").wait_for_log("this worker takes over")
    scene.wait_for_run()
    scene.task.clear()
    scene.wait_for_run(2)
    scene.exit()
    assert scene.outcome(2) == "success"
    assert (scene.states(), scene.task.xcom("result")) == (["CANCELLED", "COMPLETED"], "done")


def test_clearing_a_task_whose_worker_has_died_unnoticed_is_not_taken_for_a_retry(scene):
    scene.start("retrying", "blocking")
    worker = scene.task.process()
    supervisor = worker.parent()
    supervisor.suspend()
    try:
        worker.kill()
        scene.task.clear()
    finally:
        supervisor.resume()
    scene.wait_for_run(2)
    scene.exit()
    assert scene.outcome(2) == "success"
    assert (scene.states(), len(set(scene.runs))) == (["CANCELLED", "COMPLETED"], 2)


def test_clearing_a_task_that_left_its_job_and_lost_its_task_state_cancels_the_job(scene):
    """That is what `[state_store] clear_on_success` does to it."""
    assert scene.trigger("detached", "blocking").outcome() == "success"
    scene.run.wait()
    scene.wait_for_run()
    scene.delete_task_state()
    scene.task.clear()
    scene.wait_for_run(2)
    scene.exit()
    until(lambda: scene.states() == ["CANCELLED", "COMPLETED"])
    assert [mark[0] for mark in scene.marks] == ["start", "end", "start", "end"]


@both_modes
def test_a_task_whose_state_is_deleted_keeps_its_job_through_a_retry_or_a_deferral(scene, mode):
    scene.start("retrying", mode)
    scene.delete_task_state()
    if mode == "blocking":
        scene.task.process().kill()
    scene.exit()
    assert scene.outcome(2 if mode == "blocking" else 1) == "success"
    assert (scene.states(), scene.task.xcom("result")) == (["COMPLETED"], "done")


@pytest.mark.parametrize(("mode", "watched"), [("blocking", True), ("blocking", False), ("deferred", True)])
def test_after_scancel_no_retry_runs_the_job_again_but_a_clear_does(scene, mode, watched):
    scene.start("retrying", mode)
    worker, tries = (None, 1) if watched else (scene.task.process(), 2)
    if worker:
        worker.suspend()
    scene.slurm.run("scancel", scene.jobs()[0][0])
    if worker:
        scene.wait_until_cancelled()
        worker.kill()
    assert scene.run.wait(PATIENCE) == "failed"
    assert (scene.task.info["try_number"], scene.states()) == (tries, ["CANCELLED"])
    assert (scene.task.xcom("error")["kind"], "JobCancelled" in scene.task.log()) == ("cancelled", True)
    scene.exit()
    scene.task.clear()
    assert scene.outcome(tries + 1) == "success"


def test_clearing_a_finished_task_runs_it_afresh(scene):
    scene.exit()
    assert scene.trigger("plain", "blocking").outcome() == "success"
    scene.run.wait()  # Airflow never runs a task that is cleared just as its run is being marked successful.
    scene.exit()
    scene.task.clear()
    assert scene.outcome(2) == "success"
    assert len(set(scene.runs)) == 2
    assert len(scene.task.xcom("attempts")) == 1


@pytest.mark.parametrize(("how", "conn"), [("kill", "slurm"), ("terminate", "slurm"), ("kill", "local")])
def test_a_retry_adopts_the_job_of_a_worker_that_was_killed_or_evicted(scene, how, conn):
    scene.start("retrying", "blocking", conn=conn)
    scheduler_id = scene.airflow.api("GET", f"{scene.task.path}/state-store/torchx")["value"]["job"]["scheduler_id"]
    getattr(scene.task.process(), how)()
    scene.wait_for_log(f"Adopted {conn} job {scheduler_id} from try 1", 2)
    scene.exit()
    assert scene.outcome(2) == "success"
    assert len(scene.runs) == 1
    assert scene.shown(2) == [1]


def test_a_retry_collects_the_outcome_of_a_job_that_ended_unwatched(scene):
    scene.start("retrying", "blocking")
    worker = scene.task.process()
    worker.suspend()
    scene.exit()
    until(lambda: scene.states() == ["COMPLETED"])
    worker.kill()
    assert scene.outcome(2) == "success"
    assert (len(scene.runs), scene.task.xcom("result")) == (1, "done")


def test_a_retry_reports_the_failure_that_airflow_never_heard_of_and_would_not_have_retried(scene):
    scene.exit(3)
    assert scene.trigger("unheard", "blocking").outcome(2) == "failed"
    assert (scene.task.info["try_number"], len(scene.runs), scene.task.xcom("error")["exit_code"]) == (2, 1, 3)


def test_a_worker_watches_the_job_of_a_trigger_that_fails(scene):
    scene.trigger("newer", "deferred").wait_for_log("this worker takes over")
    scene.exit()
    assert scene.outcome() == "success"
    assert (scene.states(), scene.shown()) == (["COMPLETED"], [1])


@both_modes
def test_the_replica_that_fails_is_named_and_the_other_is_stopped(scene, mode):
    other, failing = Program(scene.folder / "0"), Program(scene.folder / "1")
    scene.trigger("pair", mode)
    other.wait_for_run()
    failing.exit(3)
    assert scene.outcome() == "failed"
    assert "ApplicationFailed: worker/1 on n" in scene.task.log()
    assert [replica["exit_code"] for replica in scene.task.xcom("replicas")] == [143, 3]


@both_modes
def test_a_crash_between_submitting_and_recording_makes_one_job(scene, mode):
    scene.spoil_sbatch(f'submit "$@" >/dev/null; while [ ! -e {scene.folder}/go ]; do sleep 1; done; exit 1')
    scene.trigger("retrying", mode).wait_for_run()
    scene.task.process().kill()
    (scene.folder / "go").touch()
    scene.wait_for_log(r"Adopted slurm job \d+ from try 1", 2)
    scene.exit()
    assert scene.outcome(2) == "success"
    assert scene.states() == ["COMPLETED"]


@pytest.mark.parametrize("first", ["", 'submit "$@" >/dev/null;'], ids=["before_queueing", "after_queueing"])
def test_sbatch_timing_out_makes_one_job(scene, first):
    scene.spoil_sbatch(f"{first} {TIMED_OUT}")
    scene.exit()
    assert scene.trigger("plain", "blocking").outcome() == "success"
    assert scene.states() == ["COMPLETED"]


@pytest.mark.parametrize("mode", ["blocking", "mapped_blocking", "sensor_poke"])
def test_eviction_on_the_last_try_cancels_the_job(scene, mode):
    scene.start("plain", mode)
    scene.task.process().terminate()
    assert scene.outcome() == "failed"
    assert scene.states() == ["CANCELLED"]
    assert "the task has no try left" in scene.task.log()


@both_modes
@pytest.mark.parametrize(("what", "state"), [("task", "failed"), ("task", "success"), ("run", "failed")])
def test_marking_cancels_the_job_although_a_retry_remains(scene, mode, what, state):
    scene.start("retrying", mode)
    getattr(scene, what).mark(state)
    scene.wait_until_cancelled()
    assert scene.task.state == state
    if (state, mode) == ("success", "deferred"):  # No worker sees the job end, but the report has what it used.
        until(lambda: scene.task.xcom("_torchx_last_job"), "the XCom for the report")
        since = scene.task.info["start_date"].isoformat()
        printed = scene.airflow.cli("torchx", "report", "-o", "json", "--since", since, "--dag-id", scene.run.dag_id)
        assert json.loads(printed[printed.index('{\n  "since"') :])["total"]["run_seconds"] > 0


def test_a_job_is_cancelled_although_airflows_answer_comes_after_its_sigkill(scene):
    scene.start("late", "blocking")
    scene.task.mark("failed")
    scene.wait_until_cancelled()


@both_modes
def test_a_failed_mapped_job_is_retried_alone_with_its_checkpoint_folder(scene, mode):
    failing, other = Program(scene.folder / "0"), Program(scene.folder / "1")
    failing.exit(3)
    scene.trigger("sweep", mode)
    until(lambda: "FAILED" in scene.states())
    failing.wait_for_run(2)
    other.wait_for_run()
    scene.run["job", 1].mark("failed")
    until(lambda: "CANCELLED" in scene.states())
    failing.exit()
    assert scene.run["job", 0].wait(try_number=2) == "success"
    assert sorted(scene.states()) == ["CANCELLED", "COMPLETED", "FAILED"]
    assert failing.runs[0] == failing.runs[1] != other.runs[0]


@both_modes
def test_a_job_that_is_suspended_and_requeued_keeps_its_handle_and_its_logs(scene, mode):
    scene.start("plain", mode)
    ((job_id, _),) = scene.jobs()
    handle = scene.task.xcom("handle")
    scene.slurm.run("scontrol", "suspend", job_id)
    scene.wait_for_log("SUSPENDED")
    scene.slurm.run("scontrol", "resume", job_id)
    scene.slurm.run("scontrol", "requeue", job_id)
    scene.slurm.restart_soon(job_id)
    scene.wait_for_run(2)
    scene.exit()
    assert scene.outcome() == "success"
    assert (scene.task.xcom("handle"), scene.shown(), scene.states()) == (handle, [1, 1], ["COMPLETED"])


@both_modes
def test_the_outcome_of_a_forgotten_job_comes_from_its_record(scene, mode):
    scene.start("plain", mode)
    scene.hide(scene.jobs()[0][0])
    scene.exit(3)
    assert scene.outcome() == "failed"
    assert scene.task.xcom("error")["exit_code"] == 3


@pytest.mark.parametrize(("when", "code"), [("at_once", 0), ("at_once", 3), ("while_deferring", 0)])
def test_a_short_deferred_job_gets_its_own_outcome(scene, when, code):
    if when == "at_once":
        scene.exit(code)
    scene.trigger("plain", "deferred")
    if when == "while_deferring":
        scene.wait_for_log("Submitted")
        scene.exit(code)
    assert scene.outcome() == ("failed" if code else "success")
    assert scene.task.xcom("replicas")[0]["exit_code"] == code
    assert scene.shown() == [1]


@pytest.mark.parametrize("mode", ["sensor_poke", "sensor_reschedule", "sensor_deferred"])
def test_a_sensor_shows_each_line_once_and_pushes_the_outcome(scene, mode):
    scene.start("watching", mode)
    scene.print_up_to(500)
    scene.wait_for_log(r"line 500\.")
    scene.print_up_to(1000)
    scene.exit()
    assert scene.outcome() == "success"
    assert scene.shown() == [*range(1, 1001)]
    assert scene.task.xcom("result") == "done"


@pytest.mark.parametrize("mode", ["sensor_poke", "sensor_deferred"])
def test_a_sensor_with_cancel_on_kill_cancels_its_job(scene, mode):
    scene.start("retrying", mode)
    scene.task.mark("failed")
    scene.wait_until_cancelled()


def test_an_evicted_sensor_leaves_its_job_to_its_retry(scene):
    scene.start("retrying", "sensor_poke")
    scene.task.process().terminate()
    scene.wait_for_log("Watching slurm://", 2)
    scene.exit()
    assert (scene.outcome(2), scene.states()) == ("success", ["COMPLETED"])


def test_any_other_sensor_leaves_its_job(scene):
    scene.start("watching", "sensor_deferred")
    scene.task.clear()
    scene.wait_until_watched(try_number=2)
    scene.task.mark("failed")
    scene.wait_for_log("trigger completed", 2)
    scene.exit()
    until(lambda: scene.states() == ["COMPLETED"])


def test_a_secret_reaches_the_job_and_shows_nowhere_else(scene):
    secret = f"s3cret{uuid4().hex}"
    scene.airflow.add_connection("vault", {"conn_type": "generic", "password": secret})
    scene.start("secret", "deferred")
    ((job_id, _),) = scene.jobs()
    processes = list(psutil.process_iter(["cmdline", "environ"]))
    assert any((process.info["environ"] or {}).get("TOKEN") == secret for process in processes)
    seen = {
        "process list": json.dumps([process.info["cmdline"] for process in processes]),
        "scontrol": scene.slurm.run("scontrol", "show", "job", "--details", job_id),
        "batch script": scene.slurm.run("scontrol", "write", "batch_script", job_id, "-"),
        "database while deferred": dump(scene.airflow),
    }
    scene.exit()
    assert scene.outcome() == "success"
    assert "the token is ***" in scene.task.log()
    seen["sacct"] = scene.slurm.run("sacct", "--format=ALL", "--parsable", f"--jobs={job_id}")
    seen["database"] = dump(scene.airflow)
    logs = [*(scene.airflow.state / "logs").rglob("*.log"), *(scene.airflow.state / "run").glob("*.log")]
    job_dir = Path(scene.task.xcom("job_dir"))
    files = [path for path in job_dir.rglob("*") if path.is_file() and (path.suffix == ".log" or others_read(path))]
    seen.update({str(path): path.read_text(errors="replace") for path in (*logs, *files)})
    assert [place for place, text in seen.items() if secret in text] == []


def dump(airflow):
    """Every row of every table, but for the connection that the secret comes from."""
    tables = airflow.sql("select tablename from pg_tables where schemaname = 'public' and tablename != 'connection'")
    query = " union all ".join(f'select t::text from "{table}" t' for (table,) in tables)
    return json.dumps(airflow.sql(query))


def others_read(path):
    return os.stat(path).st_mode & (stat.S_IRGRP | stat.S_IROTH)
