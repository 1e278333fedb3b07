import signal
import sys
from pathlib import Path

import psutil
import pytest
from torchx.specs import AppState

from airflow_torchx.backends import poll_cache
from airflow_torchx.backends.lsf import parsing
from airflow_torchx.client.torchx_scheduler import TorchXScheduler
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models import verdict
from airflow_torchx.models.job_spec import RESTART_POLICY
from airflow_torchx.models.recovery import Recovery
from benchmarks.lsf_poll import commands_per_round
from tests.backends.lsf.harness import HOLD, role
from tests.labs import wait_until

SAVES = f"trap 'echo saved; exit 0' TERM; {HOLD}"


@pytest.fixture
def impatient(monkeypatch):
    """Believe an ending at once, for tests in which no requeue or late record follows it."""
    monkeypatch.setattr(verdict, "CONFIRM_SECONDS", 0)
    monkeypatch.setattr(parsing, "_SETTLE", 0)


def test_one_failed_replica_fails_the_job_while_another_still_waits(lsf):
    job = lsf.submit(role('[ "$TORCHX_REPLICA_ID" = 1 ] && exit 3; exec sleep 600', num_replicas=2))
    status = job.wait()
    assert status.state == AppState.FAILED
    assert [status.error[key] for key in ("kind", "replica", "host", "exit_code")] == ["application", 1, "lsf2", 3]


@pytest.mark.parametrize("not_found_exit", [0, 255])
def test_an_aged_out_failure_comes_from_history_and_an_unknown_job_is_not_found(lsf, impatient, not_found_exit):
    with lsf.lab.site(notice="Maintenance on Friday {all day}", not_found_exit=not_found_exit):
        ours, foreign = lsf.submit(cfg={"python": "/no/python"}), lsf.by_hand("exit 3")
        for job, exit_code in ((ours, 127), (foreign, 3)):
            lsf.lab.forget(job.id)
            status = job.status()
            assert (status.state, status.error["exit_code"]) == (AppState.FAILED, exit_code)
        assert TorchXScheduler(ours.client, None).describe("999999") is None


def test_without_history_the_record_tells_and_without_either_the_job_is_lost(lsf, impatient):
    job = lsf.submit(role("exit 3"))
    lsf.lab.forget(job.id, history=True)
    status = job.status()
    assert (status.state, status.error["exit_code"]) == (AppState.FAILED, 3)
    (Path(status.job_dir) / "status.json").unlink()
    with lsf.lab.site(history=False):
        assert job.status().state == AppState.UNKNOWN
    assert job.status().error["kind"] == "lost"


def test_a_suspended_job_stands_still_and_then_succeeds_as_one_job(lsf):
    job = lsf.hold(replicas=2, script=f"echo $$ >> pids; {HOLD}")
    lsf.lab.suspend(job.id)
    programs = [psutil.Process(int(pid)) for pid in (lsf.folder / "pids").read_text().split()]
    (leader,) = [
        each
        for program in programs
        for each in program.parents()
        if job.client.scheduler.leader_module in each.cmdline()
    ]
    wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in [leader, *programs]), "the job to stop")
    assert (job.status().state, job.status().reason) == (AppState.RUNNING, "suspended by LSF")
    lsf.lab.resume(job.id)
    lsf.release()
    assert (job.wait().state, len(job.queued), lsf.runs) == (AppState.SUCCEEDED, 1, 2)


def test_a_running_job_survives_all_that_bjobs_may_say_of_it(lsf, impatient):
    job = lsf.hold(replicas=2)
    for shown in ("MISSING", "UNKWN", "ZOMBI", "EXIT", "NOVEL"):
        lsf.lab.show_as(job.id, shown)
        assert lsf.client().statuses([job.app_id])[job.app_id].state == AppState.UNKNOWN, shown
    lsf.lab.show_as(job.id, "")
    with lsf.lab.site(down=True), pytest.raises(ClusterUnreachable, match="LSF is down"):
        job.status()
    with lsf.lab.site(down=True, down_message=""):
        assert job.status().state == AppState.UNKNOWN
    lsf.release()
    assert (job.wait().state, len(job.queued), lsf.runs) == (AppState.SUCCEEDED, 1, 2)


def test_a_pending_job_says_why_and_is_cancelled_by_bkill(lsf):
    with lsf.lab.site(dispatch=False, termination_reasons=False):
        job = lsf.submit()
        assert job.status().reason == "Not enough hosts to meet the job's spanning requirement"
        lsf.lab.terminate(job.id, "TERM_OWNER")
    assert job.wait().state == AppState.CANCELLED


@pytest.mark.parametrize(("ignores", "exit_code"), [("USR1", 130), ("INT", 143), ("INT TERM", 137)])
def test_a_killed_job_is_cancelled_whichever_signal_ended_it(lsf, ignores, exit_code):
    job = lsf.by_hand(f"trap '' {ignores}; echo run > {lsf.folder}/runs; exec sleep 600")
    wait_until(lambda: lsf.runs)
    with lsf.lab.site(terminate_interval=0.1 if exit_code == 137 else 2):
        TorchXScheduler(job.client, None).cancel(job.app_id)
        status = job.wait()
    assert (status.state, status.error["exit_code"]) == (AppState.CANCELLED, exit_code)


@pytest.mark.parametrize("at_once", [False, True], ids=["signals", "SIGKILL alone"])
def test_cancelling_ends_every_job_of_the_name(lsf, at_once):
    with lsf.lab.site(bsub="doubles", kill_parallel_jobs_at_once=at_once):
        job = lsf.hold(replicas=3, cfg={"exclusive": True})
        job.client.stop(job.app_id)
        assert job.wait().state == AppState.CANCELLED
    wait_until(lambda: [queued["state"] for queued in job.queued] == ["EXIT", "EXIT"])
    job.client.stop(job.app_id)
    assert lsf.runs == 3


@pytest.mark.parametrize("app_id", ["0", "-u all", ""])
def test_bkill_never_gets_an_id_that_means_many_jobs(lsf, app_id):
    with lsf.lab.counting() as calls, pytest.raises(InvalidJob, match="is not an LSF job id"):
        lsf.client().stop(app_id)
    assert calls == []


@pytest.mark.parametrize(
    ("reason", "keywords", "kind"),
    [
        ("TERM_PREEMPT", True, "preempted"),
        ("TERM_MEMLIMIT", True, "out_of_memory"),
        ("TERM_RUNLIMIT", True, "time_limit"),
        ("TERM_RUNLIMIT", False, "time_limit"),
        ("TERM_ADMIN", False, "cancelled"),
    ],
)
def test_a_trainer_that_lsf_ends_can_save_and_is_not_taken_for_finished(lsf, impatient, reason, keywords, kind):
    with lsf.lab.site(termination_reasons=keywords, terminate_interval=60):
        job = lsf.hold(replicas=2, script=SAVES)
        lsf.lab.terminate(job.id, reason)
        assert job.wait().error["kind"] == kind
    assert job.output("worker/0", stream="stdout") == job.output("worker/1", stream="stdout") == "saved\n"


def test_a_preemption_that_bjobs_has_dropped_is_believed_at_the_first_look(lsf):
    job = lsf.hold()
    lsf.lab.terminate(job.id, "TERM_PREEMPT")
    job.until(lambda status: "making sure" in status.reason or status.ended)
    lsf.lab.forget(job.id)
    assert job.status().error["kind"] == "preempted"


def test_a_program_that_outstays_the_run_limit_is_killed_after_our_grace_period(lsf):
    job = lsf.hold(script=f"trap '' TERM; {HOLD}", cfg={"grace_period": 0.5})
    with lsf.lab.site(terminate_interval=600):
        lsf.lab.terminate(job.id, "TERM_RUNLIMIT")
        assert job.wait().error["kind"] == "time_limit"


@pytest.mark.torch
@pytest.mark.slow
def test_a_preempted_rank_under_torchrun_gets_sigterm_and_not_lsfs_sigint(lsf, impatient):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python", "sh", "-c", SAVES]
    job = lsf.submit(role('exec "$@"', *torchrun))
    wait_until(lambda: lsf.runs)
    with lsf.lab.site(terminate_interval=60):
        lsf.lab.terminate(job.id, "TERM_PREEMPT")
        assert job.wait().error["kind"] == "preempted"
    assert job.output(stream="stdout") == "saved\n"


@pytest.mark.parametrize("keywords", [True, False])
def test_the_exit_in_the_middle_of_a_requeue_is_no_ending(lsf, keywords):
    with lsf.lab.site(termination_reasons=keywords):
        job = lsf.hold(script=f"echo started; {HOLD}")
        lsf.lab.terminate(job.id, "TERM_REQUEUE_ADMIN")
        assert not job.until(lambda status: status.ended or lsf.runs == 2).ended
    lsf.release()
    assert job.wait().state == AppState.SUCCEEDED
    assert job.output(regex="started") == "started\n" * 2


@pytest.mark.parametrize("limit", [{"cfg": {"time": "00:01:00"}}, {"directives": ("-W", "1")}], ids=["cfg", "script"])
def test_the_checkpoint_signal_comes_ahead_of_the_run_limit(lsf, limit):
    # A busy machine may send the signal before a handler could be installed, so the signal's exit code is the proof.
    job = lsf.submit(
        role("exec sleep 600"),
        recovery=Recovery(time_limit=1, checkpoint_lead=58, checkpoint_signal="SIGUSR1"),
        **limit,
    )
    status = job.wait()
    assert (status.error["kind"], status.replicas[0]["exit_code"]) == ("time_limit", 128 + signal.SIGUSR1)


def test_a_host_that_dies_is_named(lsf):
    job = lsf.hold(replicas=2)
    with lsf.lab.host_down("lsf2"):
        error = job.wait().error
    assert (error["kind"], error["host"], error["replica"]) == ("node_failure", "lsf2", 1)


@pytest.mark.parametrize("keywords", [True, False])
def test_when_the_first_host_dies_the_state_is_unknown_until_lsf_gives_it_up(lsf, impatient, keywords):
    job = lsf.hold(replicas=2)
    job.until(lambda status: status.events)
    with lsf.lab.site(termination_reasons=keywords):
        with lsf.lab.host_down("lsf1"):
            assert job.status().state == AppState.UNKNOWN
        error = job.wait().error
    assert (error["kind"], error["host"]) == ("node_failure", "lsf1")


def test_a_spare_takes_over_from_a_dead_host_in_the_same_allocation(lsf):
    job = lsf.submit(role(HOLD, num_replicas=3, min_replicas=2, max_retries=1, metadata={RESTART_POLICY: "HOT_SPARE"}))
    wait_until(lambda: lsf.runs == 2)
    with lsf.lab.host_down("lsf2"):
        job.until(lambda status: status.restarts)
        lsf.release()
        status = job.wait()
    assert (status.state, len(job.queued)) == (AppState.SUCCEEDED, 1)
    assert [replica["host"] for replica in status.replicas] == ["lsf1", "lsf3"]


def test_the_program_of_a_killed_supervisor_is_gone_before_its_spare_starts(lsf):
    script = """
        exec 9>lock
        flock -n 9 || echo overlapped
        [ "$TORCHX_RESTART_COUNT" = 1 ] && exit
        (setsid sleep 600 &)
        kill -KILL $PPID
        sleep 600
    """
    job = lsf.submit(
        role(script, num_replicas=2, min_replicas=1, max_retries=1, metadata={RESTART_POLICY: "HOT_SPARE"})
    )
    status = job.wait()
    assert (status.state, status.restarts, job.output()) == (AppState.SUCCEEDED, 1, "")


def test_a_poll_of_1000_jobs_takes_three_commands(lsf):
    assert commands_per_round(lsf.lab) == [["bjobs", "bjobs", "bhist"]] * 2


def test_blocking_tasks_share_what_bjobs_says(lsf):
    with lsf.lab.site(dispatch=False):
        jobs = [lsf.submit() for _ in range(3)]
        with lsf.lab.counting() as calls, poll_cache.answers_up_to(600):
            statuses = [job.status() for job in jobs]
        assert {status.reason for status in statuses} == {"Not enough hosts to meet the job's spanning requirement"}
        assert len(calls) == 2
        assert {each.app_id for each in TorchXScheduler(lsf.client(), None).list()} == {job.app_id for job in jobs}
