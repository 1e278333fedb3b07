"""Real preemptions, time limits and node crashes, on a cluster that these tests may break."""

from dataclasses import replace

import pytest
from torchx.specs import AppState

from airflow_torchx import Recovery
from airflow_torchx.client.job import Job
from airflow_torchx.models.handle import new_key
from airflow_torchx.spec.build import build_spec
from airflow_torchx.spec.params import JobParams
from tests.bare import client, python, saving, shell, submit, wait_for_line, wait_for_state
from tests.labs.slurm import start_slurm

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

CONF = "SlurmdTimeout=15\nPartitionName=polite Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=120"


@pytest.fixture(scope="module")
def own_lab():
    with start_slurm(accounting=False, conf=CONF) as lab, lab.activated():
        yield lab


@pytest.fixture
def lab(own_lab):
    yield own_lab
    own_lab.cancel_all()


@pytest.mark.parametrize(("partition", "seconds_to_save"), [("scavenge", 0), ("polite", 4)])
def test_a_preempted_trainer_gets_the_sites_grace_and_its_exit_0_is_not_success(lab, partition, seconds_to_save):
    job = submit(client("slurm", partition=partition, grace_period=1), saving(seconds_to_save))
    wait_for_line(job, "ready")
    lab.run("sbatch", "-purgent", "-N3", "--exclusive", "-o/dev/null", "--wrap=true")
    assert job.wait(120).error["kind"] == "preempted"
    assert "saved" in list(job.logs())


def test_a_result_that_was_written_early_does_not_make_a_preempted_job_finished(lab):
    early = shell("""echo 1 >"$TORCHX_RESULT_FILE"; trap 'exit 0' TERM; echo ready; while :; do sleep 1; done""")
    job = submit(client("slurm", partition="polite"), early)
    wait_for_line(job, "ready")
    lab.run("sbatch", "-purgent", "-N3", "--exclusive", "-o/dev/null", "--wrap=true")
    assert job.wait(120).error["kind"] == "preempted"


def test_an_element_whose_step_saves_and_exits_with_0_at_a_preemption_runs_again(lab, tmp_path):
    script = """#!/bin/sh
        if [ -e saved ]; then echo '"finished"' >"$TORCHX_RESULT_FILE"; exit; fi
        srun sh -c 'trap "touch saved; exit 0" TERM; echo ready; while :; do sleep 1; done'
    """
    cluster = client("slurm", partition="polite", sbatch_args="--array=0")
    spec = build_spec(JobParams(script=script, workdir=str(tmp_path)), cluster.cluster, folder=None, default_name="a")
    spec = replace(spec, lineage=new_key("task"))

    def start():
        return Job(cluster, cluster.handle(cluster.start(spec, new_key("array")).app_id))

    wait_for_line(first := start(), "ready")
    lab.run("sbatch", "-purgent", "-N3", "--exclusive", "-o/dev/null", "--wrap=true")
    assert first.wait(120).error["kind"] == "preempted"
    with lab.wrapped("squeue", "exit 0"):  # Slurm forgets an element long before a large array ends.
        assert first.wait(120).error["kind"] == "preempted"
    assert start().wait(120).result == ["finished"]


def test_the_time_limit_with_a_signal_ahead_of_it_a_self_requeue_and_neither(lab):
    saves = """
        import os, signal, subprocess, time
        def save(*_):
            print("saved")
            if os.environ.get("REQUEUE"):
                subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
            exit(0)
        signal.signal(signal.SIGUSR1, save)
        time.sleep(600)
    """
    cluster, recovery = client("slurm", time="00:01:00"), Recovery(time_limit=1, checkpoint_lead=25)
    unwarned = submit(cluster, saving(0))
    warned = submit(cluster, python(saves), recovery=recovery)
    requeues = submit(cluster, python(saves, env={"REQUEUE": "1"}), recovery=recovery)

    assert (warned.wait(120).error["kind"], list(warned.logs())) == ("time_limit", ["saved"])
    wait_for_line(requeues, "saved")
    assert wait_for_state(requeues, "PENDING").error is None
    assert unwarned.wait(180).error["kind"] == "time_limit"


def test_the_program_of_a_killed_supervisor_is_gone_before_its_spare_starts(lab, tmp_path):
    script = f"""
        exec 9>{tmp_path}/lock
        flock -n 9 || echo overlapped
        [ "$TORCHX_RESTART_COUNT" = 1 ] && exit
        (setsid sleep 600 &)
        kill -KILL $PPID
        sleep 600
    """
    job = submit(client("slurm"), shell(script, replicas=2, min_replicas=1, policy="HOT_SPARE", max_retries=1))
    status = job.wait(60)
    assert (status.state, status.restarts) == (AppState.SUCCEEDED, 1)
    assert "overlapped" not in list(job.logs())


def test_a_node_crash_is_named_and_a_spare_takes_over_in_the_same_allocation(lab, tmp_path):
    script = f'echo "ready on $SLURMD_NODENAME"; until [ -e {tmp_path}/go ]; do sleep 0.1; done'
    spread = client("slurm", sbatch_args=["--nodes=3", "--ntasks-per-node=1", "--no-requeue"], grace_period=1)
    spared = submit(spread, shell(script, replicas=3, min_replicas=2, policy="HOT_SPARE", max_retries=1))
    plain = submit(spread, shell(script, replicas=3))
    on_the_node = submit(client("slurm", sbatch_args=["--nodelist=n2", "--no-requeue"]), shell(script))
    for job, replica in (spared, 1), (plain, 1), (on_the_node, 0):
        wait_for_line(job, "ready on n2", replica=replica)
    allocation = spared.status().scheduler_id

    with lab.stopped("n2"):
        errors = [job.wait(180).error for job in (plain, on_the_node)]
        assert [(error["kind"], error["host"]) for error in errors] == [("node_failure", "n2")] * 2
        wait_for_line(spared, "ready on n3", replica=1)
        (tmp_path / "go").touch()
        status = spared.wait(120)
    assert (status.state, status.scheduler_id, status.restarts) == (AppState.SUCCEEDED, allocation, 1), status.error
    assert list(spared.logs(replica=0)) == ["ready on n1"]
