"""One job for a key whatever sbatch does, and a job's outcome when Slurm has forgotten it."""

import pytest
from torchx.specs import AppState

from airflow_torchx.client.cancel import cancel
from airflow_torchx.client.job import Job, statuses
from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.models.handle import Handle, app_id_of, new_key
from tests.bare import client, finish, role, shell, spec, submit, wait_for_state
from tests.labs import wait_until
from tests.labs.slurm import start_slurm

TIMED_OUT = 'echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2; exit 1'


def first_time(marker, script):
    return f'if mkdir {marker} 2>/dev/null; then {script}; fi; exec "$REAL" "$@"'


def jobs_named(slurm, key):
    return slurm.queue("--states=all", f"--name={app_id_of(key)}")


@pytest.mark.parametrize("before_timing_out", ["true", '"$REAL" "$@" >/dev/null'], ids=["not queued", "queued"])
def test_an_sbatch_that_times_out_leaves_one_job(slurm, tmp_path, before_timing_out):
    key = new_key("timeout")
    with slurm.wrapped("sbatch", first_time(tmp_path / "once", f"{before_timing_out}; {TIMED_OUT}")):
        job = submit(client("slurm"), role("true"), key=key)
    assert job.wait(60).state == AppState.SUCCEEDED
    assert jobs_named(slurm, key) == [job.status().scheduler_id]


def test_a_submission_that_lands_late_runs_nothing(slurm, tmp_path):
    key, late, marks = new_key("late"), tmp_path / "late.sh", tmp_path / "marks"
    with slurm.wrapped("sbatch", first_time(tmp_path / "once", f"cat >{late}; {TIMED_OUT}")):
        job, status = finish(client("slurm"), shell(f"echo ran >>{marks}"), key=key)
    slurm.run("sbatch", "--wait", late, check=False)
    assert len(jobs_named(slurm, key)) == 2
    assert marks.read_text() == "ran\n"
    assert (job.status().state, job.status().scheduler_id) == (AppState.SUCCEEDED, status.scheduler_id)


def test_a_key_that_was_cancelled_before_its_submission_gets_no_job(slurm):
    cluster, key = client("slurm"), new_key("early")
    assert cancel(cluster, app_id_of(key)).state == AppState.CANCELLED
    assert cluster.start(spec(role("true")), key).scheduler_id is None
    assert jobs_named(slurm, key) == []


def test_hosts_are_avoided_only_while_the_job_still_fits(slurm):
    cluster = client("slurm", exclusive=True)
    _, status = finish(cluster, role("true", replicas=2), avoid_hosts=("n1", "n2"))
    assert sorted(replica["host"] for replica in status.replicas) == ["n2", "n3"]


@pytest.mark.each_slurm
def test_others_jobs_are_described_with_what_slurm_knows(slurm):
    commands = {"exit 3": [], "true": [], "exit $SLURM_ARRAY_TASK_ID": ["--array=0-1"], "sleep 600": []}
    ids = [slurm.run("sbatch", "--parsable", "-o/dev/null", *more, f"--wrap={each}") for each, more in commands.items()]
    *short, long = (Job(client("slurm"), f"slurm://torchx/{job_id}") for job_id in ids)
    assert [job.wait(60).state.name for job in short] == ["FAILED", "SUCCEEDED", "FAILED"]
    wait_for_state(long, "RUNNING")
    long.cancel()
    assert long.status().error["kind"] == "cancelled"
    assert not Job(client("slurm"), "slurm://torchx/99999999").status().exists


def test_a_poll_of_many_jobs_is_one_command(slurm):
    cluster = client("slurm", sbatch_args=["--hold"])
    handles = [submit(cluster, role("true")).handle for _ in range(12)]
    with slurm.recording() as calls:
        found = statuses(client("slurm"), handles)
    slurm.cancel_all()
    assert {status.state for status in found.values()} == {AppState.PENDING}
    assert [call.split()[0] for call in calls] == ["squeue"]


@pytest.mark.slurm
@pytest.mark.slow
@pytest.mark.parametrize("accounting", [True, False])
def test_outcomes_outlive_the_controllers_memory(accounting, monkeypatch):
    monkeypatch.setattr("airflow_torchx.models.verdict.CONFIRM_SECONDS", 2)
    with start_slurm(nodes=1, accounting=accounting, conf="MinJobAge=2") as lab, lab.activated():
        failed = submit(client("slurm"), shell("exit 3"))
        never_started = submit(client("slurm", sbatch_args=["--hold"]), role("true"))
        lab.run("scontrol", "update", f"job={never_started.status().scheduler_id}", "name=renamed")
        lab.run("scancel", never_started.status().scheduler_id)
        wait_until(lambda: not lab.queue("--states=all"), "Slurm to forget", timeout=180)
        assert (failed.status().state, failed.status().error["exit_code"]) == (AppState.FAILED, 3)
        assert never_started.wait(60).error["kind"] == ("cancelled" if accounting else "lost")


def test_blocking_tasks_share_a_listing_but_never_one_older_than_their_job(slurm):
    def poll_once(job):
        watch = Watch(Handle.parse(job.handle).app_id, interval=600)
        watch.pause = 600  # As it is after a long wait.
        return next(follow(client("slurm"), watch)).status.state

    held = client("slurm", sbatch_args=["--hold"])
    jobs = [submit(held, role("true")) for _ in range(5)]
    with slurm.recording() as calls:
        states = [poll_once(job) for job in jobs]
        states.append(poll_once(submit(held, role("true"))))
    slurm.cancel_all()
    assert states == [AppState.PENDING] * 6
    assert [call.split()[0] for call in calls] == ["squeue", "sbatch", "squeue"]
