"""What Slurm's signals mean to a job's leader, on a cluster that has no accounting and soon forgets a job."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from torchx.specs import AppState

from airflow_torchx import Recovery
from airflow_torchx.client.job import Job
from airflow_torchx.models.handle import new_key
from airflow_torchx.spec import JobParams, build_spec
from tests.bare import client, role, saving, shell, submit, wait_for_line
from tests.labs import wait_until
from tests.labs.slurm import start_slurm
from tests.storage.test_secrets_on_disk import SECRET, holders

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.timeout(600)]

TRAINER = """
import os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: (print("saved", flush=True), os._exit(0)))
print("ready", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.5)
"""
GPU_SHAPES = ["--gpus=1 --cpus-per-gpu=2", "--gpus=1 --ntasks-per-gpu=1", "--nodes=2 --gpus-per-node=1"]


@pytest.fixture(scope="module")
def lab():
    with start_slurm(nodes=2, accounting=False, conf="MinJobAge=2\nKillWait=10") as lab, lab.activated():
        yield lab


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    (folder / "train.py").write_text(TRAINER)
    return folder


@pytest.fixture(scope="module")
def train(folder):
    return f"{sys.executable} -IS {folder}/train.py {folder}/finish"


def script(directives, body, **params):
    cluster = client("slurm")
    text = f"#!/bin/bash\n#SBATCH --time=2 {directives}\n{body}\n"
    job = build_spec(JobParams(script=text, **params), cluster.cluster, folder=None, default_name="test")
    return Job(cluster, cluster.handle(cluster.start(job, new_key("test")).app_id))


def with_srun(lab, folder, body):
    """Give the jobs that are submitted in the block this script for srun."""
    folder.mkdir()
    (folder / "srun").write_text(f"#!/bin/bash\nREAL={lab.bin}/srun\n{body}\n")
    (folder / "srun").chmod(0o755)
    return patch.dict(os.environ, PATH=f"{folder}:{os.environ['PATH']}")


def events(job):
    return "\n".join(event["text"] for event in job.status().events)


@pytest.fixture(scope="module")
def jobs(lab, folder, train):
    """The jobs that wait for a time limit or to be forgotten. Slurm sends their signals after 20 to 50 s."""

    def warned(signal):
        return submit(client("slurm", time="00:02:00", sbatch_args=[f"--signal={signal}@70"]), role(*train.split()))

    tells_child = f"{train} &\ntrap 'sleep 1; kill -USR1 $!; wait; exit 0' TERM\nwait"
    saves = Recovery(time_limit=1, checkpoint_lead=90)
    extended = submit(client("slurm", time="00:02:00"), role(*train.split()), recovery=saves)
    wait_for_line(extended, "ready")
    lab.run("scontrol", "update", f"JobId={extended.status().scheduler_id}", "TimeLimit=30")
    jobs = {
        "extended": extended,
        "USR1": warned("USR1"),
        "B:USR1": warned("B:USR1"),
        "no step": script("--signal=USR1@70", f"srun true\nuntil [ -e {folder}/warned ]; do sleep 1; done"),
        "a script's USR1": script("--signal=USR1@70", f"srun {train}"),
        "a script's B:TERM": script("--signal=B:TERM@70", tells_child),
        "quick": script("--signal=USR1@65", "true"),
        "stubborn": submit(client("slurm"), shell("trap '' TERM; echo ready; sleep 600")),
    }
    refuses = '[[ $* = *torchx-save* ]] && { echo "srun: error: step limit reached" >&2; exit 1; }\nexec $REAL "$@"'
    with with_srun(lab, folder / "refuses", refuses):
        jobs["refused"] = script("", f"srun {train}", recovery=saves)
    wait_for_line(jobs["stubborn"], "ready")
    lab.run("scancel", jobs["stubborn"].status().scheduler_id)
    return jobs


@pytest.mark.parametrize("case", ["USR1", "B:USR1", "a script's USR1", "a script's B:TERM"])
def test_exit_0_after_the_users_own_signal_is_the_time_limit(jobs, case):
    status = jobs[case].wait(180)
    assert (status.error and status.error["kind"], status.replicas[0]["exit_code"]) == ("time_limit", 0)
    assert "saved" in list(jobs[case].logs())


def test_a_script_that_ends_before_its_signal_has_finished(jobs):
    assert jobs["quick"].wait(120).state == AppState.SUCCEEDED


def test_a_script_that_has_no_step_when_the_signal_comes_can_still_finish(jobs, folder):
    jobs["a script's USR1"].wait(180)  # It was submitted later, so its signal comes no sooner.
    (folder / "warned").touch()
    assert jobs["no step"].wait(120).state == AppState.SUCCEEDED, events(jobs["no step"])


def test_a_checkpoint_signal_that_cannot_be_sent_is_told(jobs):
    wait_until(lambda: "the checkpoint signal failed: srun: error: step limit reached" in events(jobs["refused"]))
    assert "sent SIG" not in events(jobs["refused"])


def test_an_extended_time_limit_puts_the_checkpoint_signal_off(jobs):
    wait_until(lambda: "The time limit was extended" in events(jobs["extended"]))
    assert (jobs["extended"].status().state, list(jobs["extended"].logs())) == (AppState.RUNNING, ["ready"])


def test_a_job_that_outlasts_the_grace_of_a_scancel_is_cancelled_even_once_slurm_forgets_it(lab, jobs):
    job = jobs["stubborn"]
    job_id = job.status().scheduler_id
    wait_until(lambda: job_id not in lab.queue("--states=all"), "Slurm to forget the job", interval=1)
    assert Job(client("slurm"), job.handle).wait(120).error["kind"] == "cancelled"


@pytest.mark.each_slurm
@pytest.mark.parametrize(("options", "kind"), [([], "cancelled"), (["--batch", "--signal=TERM"], "preempted")])
def test_the_leader_records_a_scancel_but_does_not_take_a_mere_signal_for_one(lab, options, kind):
    job = submit(client("slurm"), saving(0))
    wait_for_line(job, "ready")
    lab.run("scancel", *options, job.status().scheduler_id)
    assert json.loads(Path(job.wait(120).job_dir, "status.json").read_text())["error"]["kind"] == kind


@pytest.mark.each_slurm
def test_the_checkpoint_signal_reaches_the_steps_of_a_script_that_is_sized_by_gpus(lab, train):
    recovery = Recovery(time_limit=1, checkpoint_lead=100)
    for job in [script(shape, f"srun {train}", recovery=recovery) for shape in GPU_SHAPES]:
        assert job.wait(180).error["kind"] == "time_limit"
        assert "saved" in list(job.logs()), events(job)


@pytest.mark.each_slurm
def test_a_second_role_with_no_cpu_does_not_inherit_the_cpus_of_the_first(lab):
    job = submit(client("slurm"), role("true", name="trainer", cpu=4), role("true", name="reader"))
    assert job.wait(120).state == AppState.SUCCEEDED


@pytest.mark.each_slurm
def test_replicas_can_share_a_gpu(lab):
    job = submit(client("slurm", sbatch_args=["--ntasks-per-gpu=2"]), role("true", replicas=4, cpu=1, gpu=1))
    status = job.wait(120)
    assert status.state == AppState.SUCCEEDED, status.error


def test_a_failed_job_that_nobody_watches_deletes_its_secrets(lab, tmp_path):
    leaks = shell('echo "\\"$TOKEN\\"" > "$TORCHX_RESULT_FILE"; exit 3')
    submit(client("slurm", job_root=str(tmp_path)), leaks, secret_env={"TOKEN": SECRET})
    wait_until(lambda: not holders(tmp_path), "the secrets to go")
    assert list(tmp_path.glob("jobs/*/replicas/worker.0"))


def test_srun_is_told_not_to_kill_the_supervisor_with_a_program_that_runs_out_of_memory(lab, tmp_path):
    with with_srun(lab, tmp_path / "bin", f'echo "$SLURM_OOM_KILL_STEP" > {tmp_path}/seen\nexec $REAL "$@"'):
        job = submit(client("slurm", sbatch_args=["--oom-kill-step=1"]), role("true"))
    assert (job.wait(120).state, (tmp_path / "seen").read_text()) == (AppState.SUCCEEDED, "0\n")


def test_a_supervisor_that_dies_with_its_step_for_want_of_memory_is_no_node_failure(lab, tmp_path):
    # The lab has no cgroups, so the program plays the kernel, and this script prints what srun would.
    says = '$REAL "$@"\necho "srun: error: n1: task 0: Out Of Memory" >&2\nexit 1'
    with with_srun(lab, tmp_path / "bin", says):
        job = submit(client("slurm"), shell("kill -KILL $PPID $$"))
    error = job.wait(120).error
    assert (error["kind"], error["replica"]) == ("out_of_memory", 0)
