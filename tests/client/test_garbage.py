"""What `gc` takes and leaves, in job roots that real local jobs have filled."""

import os
import signal
import time
from pathlib import Path

import pytest

from airflow_torchx.backends import scheduler_client_type
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.garbage import collector_for
from airflow_torchx.client.job import Job
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import Handle, new_key
from airflow_torchx.spec import JobParams, build_spec
from tests.labs import wait_until

DAY = 86400
SAVE = 'echo weights > "$TORCHX_CHECKPOINT_DIR/last"'


class Site:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "root"
        self.client = self.client_with()
        (folder / "code").mkdir()
        (folder / "code/train.py").write_text("pass")

    def client_with(self, scheduler="local", **cfg):
        options = scheduler_client_type(scheduler).options_type.parse(cfg)
        return client_for(Cluster(scheduler, options, index_root=str(self.root)))

    def find(self, age, *, checkpoints=False, needed=()):
        return collector_for(self.client).find(age, checkpoints=checkpoints, needed=lambda _: needed)

    def start(self, script=SAVE, client=None, **params):
        client = client or self.client
        params = JobParams(entrypoint="sh", args=["-c", script], workspace="code", **params)
        job = build_spec(params, client.cluster, folder=self.folder, default_name="job")
        return Job(client, client.handle(client.start(job, new_key("job")).app_id))

    def finish(self, **params):
        status = self.start(**params).wait(120)
        assert not status.error
        return status

    def age(self):
        for path in self.folder.rglob("*"):
            os.utime(path, (time.time() - 40 * DAY,) * 2, follow_symlinks=False)

    def collect(self, **options):
        garbage = self.find(30 * DAY, **options)
        return sorted(each.kind for each in collector_for(self.client).delete(garbage, 30 * DAY)[0])

    def files(self):
        return {path for path in self.root.rglob("*") if path.is_file()}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_an_old_job_goes_with_all_it_used_but_its_checkpoints_only_when_asked(site):
    status = site.finish()
    assert site.collect(checkpoints=True) == []
    site.age()
    assert site.collect() == ["bytecode", "job", "runtime", "working folder", "workspace"]
    assert site.files() == {Path(status.checkpoint_dir, "last")}
    assert site.collect(checkpoints=True) == ["checkpoints"]
    assert sorted(path.name for path in site.root.rglob("*")) == ["jobs", "store", "tasks"]


def test_a_live_job_keeps_its_files_however_old_they_are(site):
    site.finish()
    live = site.start(f"{SAVE}; echo saved; sleep 600")
    try:
        wait_until(lambda: any(live.logs(regex="saved")))
        site.age()
        assert site.collect(checkpoints=True) == ["checkpoints", "job", "working folder"]
        assert Path(live.status().checkpoint_dir, "last").exists()
        assert list(live.logs()) == ["saved"]
    finally:
        live.cancel()


def test_a_job_that_a_task_may_still_ask_about_stays(site):
    status = site.finish()
    site.age()
    assert site.collect(checkpoints=True, needed={Handle.parse(status.handle).app_id}) == []


@pytest.mark.parametrize("where", ["elsewhere", "another job's"])
def test_a_named_checkpoint_dir_is_never_deleted(site, where):
    named = str(site.folder / "mine") if where == "elsewhere" else site.finish().checkpoint_dir
    site.finish(checkpoint_dir=named)
    site.age()
    assert "job" in site.collect(checkpoints=True)
    assert site.collect(checkpoints=True) == []
    assert Path(named, "last").exists()


@pytest.mark.parametrize("doubt", ["a newer format", "another scheduler"])
def test_a_job_in_doubt_stays_with_all_it_uses(site, doubt):
    folder = Path(site.finish().job_dir)
    if doubt == "a newer format":
        (folder / "manifest.json").write_text('{"version": 99}')
    else:
        (folder / "manifest.json").write_text((folder / "manifest.json").read_text().replace('"local"', '"slurm"'))
    site.age()
    assert site.collect(checkpoints=True) == []


def test_a_local_job_whose_leader_was_killed_goes_once_its_record_has_stood_still(site):
    job = site.start("echo started; sleep 600")
    wait_until(lambda: any(job.logs(regex="started")))
    os.kill(int(job.status().scheduler_id), signal.SIGKILL)
    assert job.wait(120).error["kind"] == "lost"
    assert site.find(0) == []  # So looks a live job of another host, on a disk without locks.
    site.age()
    assert site.collect() == ["bytecode", "job", "runtime", "working folder", "workspace"]


def test_a_job_that_left_no_ending_goes_only_on_the_word_of_its_own_slurm(site, slurm):
    site.client = site.client_with("slurm", sbatch_args=["--hold"])
    job = site.start()
    slurm.run("scancel", job.status().scheduler_id)
    job.wait(120)
    site.age()
    with slurm.wrapped("squeue", ":"), slurm.wrapped("sacct", ":"):  # Another cluster with the same disk.
        assert site.collect() == []
    assert site.collect() == ["job", "runtime", "workspace"]


def test_a_ray_job_in_the_same_root_stays_and_while_it_runs_so_do_all_working_folders(site):
    folder = Path(site.finish().job_dir)
    for name in ("manifest.json", "submit.lock"):  # Ray's driver writes neither.
        (folder / name).unlink()
    record = (folder / "status.json").read_text()
    (folder / "status.json").write_text(record.replace('"ended": true', '"ended": false'))
    site.age()
    assert site.collect(checkpoints=True) == ["bytecode", "runtime", "workspace"]
    (folder / "status.json").write_text(record)
    site.age()
    assert site.collect() == ["working folder"]


def test_what_people_put_in_the_root_stays(site):
    site.finish()
    theirs = {site.root / name for name in ("jobs/notes/todo", "store/model.pt", "tasks/mine/checkpoints/last")}
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (next(site.root.glob("tasks/*/workspace-*/")) / "data").symlink_to(site.folder / "code")
    site.age()
    site.collect(checkpoints=True)
    assert site.files() == theirs
    assert (site.folder / "code/train.py").exists()


def test_a_workspace_that_a_new_job_takes_up_meanwhile_stays(site):
    site.finish()
    site.age()
    garbage = site.find(30 * DAY)
    site.finish()
    gone = sorted(each.kind for each in collector_for(site.client).delete(garbage, 30 * DAY)[0])
    assert gone == ["bytecode", "job", "working folder"]  # A job that misses the bytecode makes it anew.


def test_a_job_in_another_root_goes_with_its_link(site):
    status = site.finish(client=site.client_with(job_root=str(site.folder / "scratch")))
    site.age()
    assert site.collect() == ["job"]
    assert not Path(status.job_dir).exists()
    assert not list((site.root / "jobs").iterdir())
