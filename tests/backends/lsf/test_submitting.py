import threading

import pytest
from torchx.specs import AppState

from airflow_torchx.backends import commands
from airflow_torchx.client.torchx_scheduler import TorchXScheduler
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models.handle import app_id_of, new_key
from tests.backends.lsf.harness import role
from tests.labs import wait_until

COUNT = role("echo run >> runs")


def test_three_replicas_are_one_allocation_and_need_no_image_or_memory(lsf):
    job = lsf.submit(role("hostname", num_replicas=3, cpu=2))
    status = job.wait()
    (queued,) = job.queued
    assert status.state == AppState.SUCCEEDED
    assert (queued["options"]["-n"], queued["options"]["-R"]) == ("6", ["span[ptile=2]"])
    assert [replica["host"] for replica in status.replicas] == ["lsf1", "lsf2", "lsf3"]
    assert [job.output(f"worker/{number}") for number in range(3)] == ["lsf1\n", "lsf2\n", "lsf3\n"]


def test_text_stays_text_and_a_missing_folder_with_a_space_is_made(lsf):
    text = f"$(touch {lsf.folder}/ran) `touch {lsf.folder}/ran`\nEOF\nSCRIPT\n#BSUB -q nope\n'\""
    root = lsf.folder / "new" / "it's a $(folder) %J"
    printer = role('printf "%s|%s" "$1" "$ODD"', text, env={"ODD": text.replace("$", "$$")}, num_replicas=2)
    job = lsf.submit(printer, cfg={"job_root": str(root)})
    assert job.wait().job_dir.startswith(str(root))
    assert job.output("worker/0") == job.output("worker/1") == f"{text}|{text}"
    assert not (lsf.folder / "ran").exists()
    assert "touch" not in str(job.queued)


def test_each_replica_sees_only_its_own_gpus_also_on_a_shared_host(lsf):
    job = lsf.submit(role('echo "$(hostname) $CUDA_VISIBLE_DEVICES"', num_replicas=4, gpu=3))
    job.wait()
    seen = [job.output(f"worker/{number}").strip() for number in range(4)]
    assert seen == ["lsf1 2,3,4", "lsf1 5,6,7", "lsf2 2,3,4", "lsf2 5,6,7"]


def test_roles_of_different_sizes_each_get_their_own(lsf):
    show = 'echo "gpus=$CUDA_VISIBLE_DEVICES"'
    roles = role(show, name="server", memory=100), role(show, num_replicas=2, cpu=4, gpu=1, memory=2000)
    job = lsf.submit(*roles, cfg={"gpu_type": "H100"})
    job.wait()
    assert job.queued[0]["options"]["-gpu"] == "j_exclusive=yes"
    shares = [(share["slots"], share["memory_mb"], share["gpus"]) for share in job.queued[0]["shares"]]
    assert shares == [(1, 100, []), (4, 2000, [7]), (4, 2000, [7])]
    assert [job.output(name) for name in ("server/0", "worker/0", "worker/1")] == ["gpus=\n", "gpus=7\n", "gpus=7\n"]


@pytest.mark.parametrize(("unit", "scope"), [("MB", "host"), ("KB", "host"), ("GB", "task"), ("MB", "task")])
def test_memory_is_reserved_in_the_sites_unit_and_scope(lsf, unit, scope):
    with lsf.lab.site(memory_unit=unit, reserve_per_task=scope == "task"):
        job = lsf.submit(role(cpu=4, gpu=1, memory=6144), cfg={"memory_unit": unit, "memory_scope": scope})
    (share,) = job.queued[0]["shares"]
    assert (share["memory_mb"], len(share["gpus"])) == (6144, 1)


@pytest.mark.parametrize("site", [{"reserve_per_task": True}, {"scoped_usage": False}], ids=["per task", "an old LSF"])
def test_memory_needs_no_scope(lsf, site):
    with lsf.lab.site(**site):
        job = lsf.submit(role(cpu=4, memory=6144))
    assert [share["memory_mb"] for queued in job.queued for share in queued["shares"]] == [6144]


def test_a_job_inherits_what_finds_lsf_and_nothing_private(lsf, monkeypatch):
    for name in ("LSF_ENVDIR", "AIRFLOW__CORE__FERNET_KEY", "PRIVATE_TOKEN", "LSB_BSUB_ERR_RETRY", "LSB_BJOBS_FORMAT"):
        monkeypatch.setenv(name, "the worker's")
    job = lsf.submit(role("env"))
    job.wait()
    assert job.output(regex="the worker's|LSB_NTRIES") == "LSF_ENVDIR=the worker's\n"


@pytest.mark.parametrize(
    ("cfg", "cpu", "words"),
    [
        ({"lsf_queue": "nope", "project": "p1"}, 1, "nope: No such queue. Job not submitted."),
        ({"project": "p1"}, 500, "Too many processors requested"),
        ({}, 1, "You must name one of your projects with -P.; Request aborted by esub"),
        ({"bsub_args": ["-R", "select[&]"]}, 1, "Bad resource requirement syntax"),
        ({"bsub_args": ["-nope"]}, 1, "illegal option -- nope"),
    ],
)
def test_a_refusal_is_quoted_and_leaves_nothing_queued(lsf, cfg, cpu, words):
    key = new_key("refused")
    with lsf.lab.site(required_project="p1"), pytest.raises(InvalidJob, match=f"bsub refused the job: .*{words}"):
        lsf.submit(role(cpu=cpu, num_replicas=2), cfg=cfg, key=key)
    assert lsf.lab.jobs(app_id_of(key)) == []
    assert TorchXScheduler(lsf.client(), None).describe(app_id_of(key)) is None


def test_a_missing_bsub_is_named(lsf, monkeypatch):
    monkeypatch.setenv("PATH", str(lsf.folder))
    with pytest.raises(InvalidJob, match="bsub was not found on the Airflow worker"):
        lsf.submit()


def test_a_job_whose_reply_was_lost_is_found_by_its_name(lsf):
    with lsf.lab.site(bsub="loses"):
        job = lsf.submit(COUNT)
    assert job.wait().state == AppState.SUCCEEDED
    assert ([queued["id"] for queued in job.queued], lsf.runs) == ([job.id], 1)


def test_a_bsub_that_times_out_and_lands_late_does_not_run_the_program_twice(lsf, monkeypatch):
    key = new_key("late")
    with lsf.lab.site(bsub="stalls"), monkeypatch.context() as patch:
        patch.setattr(commands, "_TIMEOUT", 2)
        with pytest.raises(ClusterUnreachable, match="bsub did not answer"):
            lsf.submit(COUNT, cfg={"outage_limit": 1}, key=key)
    job = lsf.submit(COUNT, key=key)
    assert job.wait().state == AppState.SUCCEEDED
    wait_until(lambda: all(queued["state"] in ("DONE", "EXIT") for queued in job.queued))
    assert lsf.runs == 1


def test_of_two_jobs_from_one_bsub_one_runs_and_gives_the_outcome(lsf):
    with lsf.lab.site(bsub="doubles"):
        job = lsf.submit(COUNT)
    status = job.wait()
    wait_until(lambda: sorted(queued["state"] for queued in job.queued) == ["DONE", "EXIT"])
    assert (status.state, lsf.runs) == (AppState.SUCCEEDED, 1)


@pytest.mark.parametrize("fault", [{"down": True}, {"down": True, "down_message": ""}, {"bsub": "rejects"}], ids=str)
def test_an_outage_is_waited_out_and_gives_one_job(lsf, fault, caplog):
    before = lsf.lab.configure(**fault)

    def repair():
        try:
            wait_until(lambda: "No answer from the cluster" in caplog.text)
        finally:
            lsf.lab.configure(**before)

    threading.Thread(target=repair).start()
    job = lsf.submit(COUNT)
    assert job.wait().state == AppState.SUCCEEDED
    assert (len(job.queued), lsf.runs) == (1, 1)


def test_a_key_whose_job_lsf_has_forgotten_is_not_run_again(lsf):
    key = new_key("once")
    first = lsf.submit(COUNT, key=key)
    lsf.lab.forget(first.id, history=True)
    again = lsf.submit(COUNT, key=key)
    assert (again.id, again.wait().state, lsf.runs) == (first.id, AppState.SUCCEEDED, 1)


@pytest.mark.parametrize(
    ("replicas", "cfg", "avoid", "hosts"),
    [
        (2, {}, ("lsf1",), ["lsf2", "lsf3"]),
        (2, {}, ("lsf2", "lsf1"), ["lsf1", "lsf3"]),
        (3, {}, ("lsf1",), ["lsf1", "lsf2", "lsf3"]),
        (1, {"lsf_queue": "gpu"}, ("lsf2", "lsf3"), ["lsf3"]),
        (1, {"bsub_args": ["-m", "lsf2"]}, ("lsf2",), ["lsf2"]),
        (1, {"bsub_args": ["-R", "select[hname!=lsf3]"]}, ("lsf1", "lsf2"), ["lsf2"]),
    ],
)
def test_failed_hosts_are_avoided_as_far_as_the_job_still_fits(lsf, replicas, cfg, avoid, hosts):
    job = lsf.submit(role(num_replicas=replicas, cpu=2), cfg=cfg, avoid_hosts=avoid)
    assert [share["host"] for share in job.queued[0]["shares"]] == hosts


def test_a_host_that_is_down_for_now_does_not_make_replicas_share(lsf):
    with lsf.lab.host_down("lsf3"):
        job = lsf.submit(role(num_replicas=3, gpu=8))
        assert job.status().state == AppState.PENDING
    assert job.wait().state == AppState.SUCCEEDED


def test_hosts_in_a_condensed_group_are_counted(lsf):
    with lsf.lab.site(condensed=("lsf2", "lsf3")):
        job = lsf.submit(role(num_replicas=3, cpu=2))
    assert [share["host"] for share in job.queued[0]["shares"]] == ["lsf1", "lsf2", "lsf3"]


def test_a_batch_script_is_sized_by_its_directives_and_fans_out_itself(lsf):
    directives = ("-q", "gpu", "-n", "2", "-R", "span[ptile=1]", "-W", "5")
    job = lsf.submit(role("blaunch hostname | sort"), directives=directives, cfg={"lsf_queue": "short"})
    assert job.wait().state == AppState.SUCCEEDED
    assert job.output() == "lsf1\nlsf2\n"
    assert [job.queued[0]["options"][flag] for flag in ("-q", "-W")] == ["short", "5"]
