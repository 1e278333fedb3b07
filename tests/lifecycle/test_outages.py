"""Jobs run on while a part of Airflow or the cluster is away. Such faults touch every task, so they come in turn."""

import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.lifecycle.scene import until

pytestmark = [pytest.mark.services, pytest.mark.slurm, pytest.mark.ssh, pytest.mark.slow]


def show_up_to(scene, line):
    scene.print_up_to(line)
    scene.wait_for_log(rf"line {line}\.")


@contextmanager
def no_free_worker(airflow):
    airflow.sql("update slot_pool set slots = 0")
    try:
        yield
    finally:
        airflow.sql("update slot_pool set slots = 128")


def hand_over(airflow, service):
    """Start another triggerer and give it every trigger, as Airflow does once their own has been silent for long."""
    newest = "select max(id) from job where job_type = 'TriggererJob'"
    before = airflow.sql(newest)
    airflow.start(service)
    until(lambda: airflow.sql(newest) != before, f"{service} to start")
    airflow.sql(f"update trigger set triggerer_id = ({newest})")


def cursor_is_stored(scene):
    """Whether the triggerer has stored a cursor that is past every line printed so far."""
    printed = sum(len(f"line {number}.\n") for number in set(scene.shown()))
    stored = scene.task.xcom("_torchx_cursor")
    return stored and stored["cursor"]["offsets"].get("worker/0") == printed


@pytest.mark.timeout(1500)  # It waits for Airflow and two more triggerers to start, while all other labs do.
def test_a_job_and_its_log_outlast_a_restart_and_a_stall_of_the_triggerer(new_scene):
    scene = new_scene().trigger("plain", "deferred")
    airflow = scene.airflow
    airflow.add_connection("fickle", scene.slurm.connection)
    resuming = new_scene().trigger("plain", "deferred", conn="fickle")
    others = [new_scene().trigger("plain", mode) for mode in ("mapped_deferred", "sensor_deferred")]
    for each in (scene, resuming, *others):
        each.wait_until_watched()
    show_up_to(scene, 200)
    until(lambda: cursor_is_stored(scene))
    airflow.restart("triggerer")
    show_up_to(scene, 400)
    until(lambda: cursor_is_stored(scene))

    # Its event loop, that is. The parent could be stopped with rows locked, and no other would ever take over.
    stalled = airflow.process("triggerer").children()
    with no_free_worker(airflow):
        try:
            for process in stalled:
                process.send_signal(signal.SIGSTOP)
            airflow.api("DELETE", "/connections/fickle")  # So the next triggerer gives that task back at once.
            hand_over(airflow, "triggerer-2")
            show_up_to(scene, 600)
            resuming.task.wait("scheduled")
            airflow.add_connection("fickle", scene.slurm.connection)
        finally:
            for process in stalled:
                process.send_signal(signal.SIGCONT)
        scene.wait_for_log("Leaving .* to the triggerer")
        resuming.wait_for_log("Leaving .* to the triggerer")

    scene.print_up_to(1000)
    for each in (scene, resuming, *others):
        each.exit()
    assert [(each.outcome(), each.states()) for each in (scene, resuming, *others)] == [("success", ["COMPLETED"])] * 4
    shown = scene.shown()
    assert list(dict.fromkeys(shown)) == [*range(1, 1001)]
    # The stalled triggerer may log its lines once more as it wakes. The restart repeats nothing.
    assert [line for line in shown if line <= 400 or line > 600] == [*range(1, 401), *range(601, 1001)]
    assert scene.task.xcom("_torchx_cursor") is None
    airflow.stop("triggerer-2")


def test_the_try_that_a_restarted_scheduler_gives_after_the_last_adopts_the_job(new_scene):
    killed, outliving = scenes = [new_scene().trigger("plain", "blocking") for _ in range(2)]
    airflow = killed.airflow
    for scene in scenes:
        scene.wait_until_watched()
    # The local executor's processes outlive their scheduler.
    scheduler = airflow.process("scheduler")
    executors = scheduler.children()
    scheduler.kill()
    # They also keep its connections open, and with those any rows that it had locked.
    airflow.sql("select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'scheduler'")
    for process in (killed.task.process().parent(), killed.task.process()):
        process.kill()
    # This worker hears that Airflow has given it up only when the next try is running.
    worker, supervisor = outliving.task.process(), outliving.task.process().parent()
    supervisor.suspend()
    try:
        airflow.sql("update job set state = 'failed' where job_type = 'SchedulerJob'")  # As after 30 s of silence.
        airflow.start("scheduler")
        for scene in scenes:
            scene.wait_for_log(r"Adopted slurm job \d+ from try 1", 2)
        supervisor.resume()
        outliving.wait_for_log("Leaving slurm job .* to the next try")
        until(lambda: not worker.is_running())
    finally:
        for process in (*executors, supervisor, worker):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    for scene in scenes:
        scene.exit()
    assert [(scene.outcome(2), scene.states()) for scene in scenes] == [("success", ["COMPLETED"])] * 2


def test_a_cleared_tasks_job_is_cancelled_while_its_next_try_waits(new_scene):
    scene = new_scene().start("plain", "deferred")
    with no_free_worker(scene.airflow):
        scene.task.clear()
        scene.wait_until_cancelled()
        scene.wait_for_log(r"\[worker/0\] told to stop")
        scene.task.mark("failed")


def test_an_ending_keeps_its_result_or_its_lines_although_the_disk_is_away_when_its_worker_comes(new_scene):
    good, bad = scenes = [new_scene().trigger("plain", "deferred") for _ in range(2)]
    jobs = Path.home() / ".airflow-torchx/jobs"
    for scene in scenes:
        scene.wait_until_watched()
    with no_free_worker(good.airflow):
        good.exit()
        bad.print_up_to(3)
        bad.exit(3)
        for scene in scenes:
            scene.task.wait("scheduled")
            scene.hide(scene.jobs()[0][0])
        away = jobs.rename(jobs.with_name("unmounted"))
    try:
        for scene in scenes:
            scene.wait_for_log("folder cannot be read")
    finally:
        away.rename(jobs)
    assert (good.outcome(), good.task.xcom("result")) == ("success", "done")
    assert (bad.outcome(), bad.shown(), bad.task.xcom("replicas")[0]["exit_code"]) == ("failed", [1, 2, 3], 3)


def test_an_outage_is_waited_out_up_to_its_limit_and_then_a_retry_adopts_the_job(new_scene):
    patient = [new_scene().trigger("plain", mode) for mode in ("blocking", "sensor_poke")]
    patient.append(new_scene().trigger("plain", "mapped_deferred", conn="ssh"))
    impatient = [
        new_scene().trigger("persistent", mode, conn="ssh", outage_limit=20) for mode in ("blocking", "deferred")
    ]
    everyone, slurm = [*patient, *impatient], patient[0].slurm
    for scene in everyone:
        scene.wait_until_watched()

    with slurm.stopped("controller"):
        with slurm.stopped("login"):
            for scene in everyone[2:]:
                scene.wait_for_log("No answer from the cluster")
        # From here on, the login node answers and its scheduler does not. squeue takes a minute to say so.
        for scene in everyone[:2]:
            scene.wait_for_log("No answer from the cluster")
        for scene in impatient:
            scene.wait_for_log("Leaving slurm job .* to the next try")
        assert [scene.task.state for scene in patient] == ["running", "running", "deferred"]

    for scene in impatient:
        scene.wait_for_log(r"Adopted slurm job \d+ from try 1", 2)
    for scene in everyone:
        scene.exit()
    assert [(scene.outcome(), len(scene.runs)) for scene in everyone] == [("success", 1)] * 5
