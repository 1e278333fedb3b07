"""A copy of a job's files is whole or absent, is continued after a fault, and stays within those files."""

import json
import os
import random
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st

from airflow_torchx.backends import scheduler_client_type
from airflow_torchx.backends.ray.file_source import RayFileSource
from airflow_torchx.client import download
from airflow_torchx.client.download import Download
from airflow_torchx.client.factory import client_for
from airflow_torchx.exceptions import InvalidJob, OutputMissing, TransferFailed
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import Handle
from airflow_torchx.runtime import transfer
from airflow_torchx.staging.batches import batches
from airflow_torchx.staging.destination import Destination
from airflow_torchx.staging.locations import open_with_fsspec
from tests.backends.ray.harness import Ray
from tests.labs.sshd import Relay, start_sshd

MODEL = {"model": "unused/"}
DATA = {"inputs": {"data": "data", "large": "large"}, "outputs": MODEL}


def copy_output(site, job, to, task="train"):
    found = Download(site.client, Handle.parse(job.handle).app_id, "${outputs.model}", "Output 'model'")
    return found.copy_to(open_with_fsspec(str(site.folder / to)), task)


@given(st.lists(st.integers(0, 5000)), st.integers(500, 3000))
def test_batches_hold_each_byte_once_and_in_order(sizes, limit):
    made = list(batches({str(number): size for number, size in enumerate(sizes)}, limit))
    assert all(sum(piece.length for piece in batch) <= limit for batch in made)
    ends, offset = [], 0
    for piece in (piece for batch in made for piece in batch):
        assert (piece.name, piece.offset) == (str(len(ends)), offset)
        offset += piece.length
        if piece.is_last:
            ends, offset = [*ends, offset], 0
    assert ends == sizes


def test_any_file_or_folder_of_a_job_can_be_fetched(site):
    script = """
        echo here >here.txt; cd "$TORCHX_CHECKPOINT_DIR"; mkdir -p step-5/sub
        echo w >step-5/sub/w; ln -s sub/w step-5/alias; ln -s . step-5/loop; mkfifo step-5/pipe; ln -s step-5 final
        echo t >"${outputs.table}"
    """
    site.write({"code/train.py": b""})
    job = site.run(script, workspace="code", outputs={"table": "scores.csv"})
    assert job.download("${checkpoint_dir}/final", site.folder / "a/b") == f"{site.folder}/a/b"
    assert job.download("here.txt", site.folder / "a") == f"{site.folder}/a/here.txt"
    job.download("${outputs.table}", f"file://{site.folder}/a/c/")
    job.download(f"{job.status().checkpoint_dir}/step-5/sub/w", site.folder / "a/renamed")
    files = {"b/sub/w": b"w\n", "b/alias": b"w\n", "here.txt": b"here\n", "c/scores.csv": b"t\n", "renamed": b"w\n"}
    assert site.read("a") == files
    with pytest.raises(OutputMissing, match=r"has no file at .*/checkpoints/none"):
        job.download("${checkpoint_dir}/none", site.folder / "a")
    with pytest.raises(InvalidJob, match="leads up"):
        job.download("${checkpoint_dir}/../../..", site.folder / "a")


@pytest.mark.parametrize(
    "script",
    [
        "ln -s $PRIVATE/key ${outputs.model}/key",
        "ln -s ../../checkpoints ${outputs.model}/up",
        "rmdir ${outputs.model}; ln -s $PRIVATE ${outputs.model}",
        'mkdir $PRIVATE/model; touch $PRIVATE/model/a; d=$(dirname ${outputs.model}); rm -r "$d"; ln -s $PRIVATE "$d"',
    ],
)
def test_a_link_out_of_an_output_is_not_followed(site, script):
    site.write({"private/key": b"not the job's"})
    job = site.run(script, outputs=MODEL, env={"PRIVATE": str(site.folder / "private")})
    with pytest.raises(TransferFailed, match=r"Output 'model' cannot be copied: .* is a link that leads out of"):
        copy_output(site, job, "out")
    assert not (site.folder / "out").exists()


def test_a_link_at_the_destination_is_replaced_and_not_written_through(site):
    site.write({"out/other": b"", "private/key": b"kept"})
    (site.folder / "out/a").symlink_to("../private/key")
    copy_output(site, site.run("echo new >${outputs.model}/a", outputs=MODEL), "out")
    assert (site.read("private")["key"], site.read("out")["a"]) == (b"kept", b"new\n")


def test_a_copy_that_is_cut_off_shows_nothing_and_is_continued(site, monkeypatch):
    job = site.run("cd ${outputs.model}; for n in a b c; do echo 0123456789 >$n; done", outputs=MODEL)
    monkeypatch.setattr(download, "_BATCH_BYTES", 8)
    read, asked, broken = transfer.read_pieces, set(), [("b", 8)]

    def failing(pieces):
        here = [(Path(file["path"]).name, offset) for file, offset, _ in pieces]
        asked.update(name for name, _ in here)
        if here == broken:
            raise RuntimeError("cut")
        return read(pieces)

    monkeypatch.setattr(transfer, "read_pieces", failing)
    with pytest.raises(TransferFailed, match="cut"):
        copy_output(site, job, "out")
    assert not (site.folder / "out").exists()
    broken.clear()
    asked.discard("a")
    copy_output(site, job, "out")
    assert "a" not in asked
    copied = site.read("out")
    assert json.loads(copied.pop("_SUCCESS"))["files"] == dict.fromkeys("abc", 11)
    assert copied == dict.fromkeys("abc", b"0123456789\n")
    assert [path.name for path in site.folder.iterdir()] == ["out"]


def test_a_task_that_runs_again_replaces_its_own_files_and_no_others(site):
    first, second = (site.run(f"cd ${{outputs.model}}; echo {n} | tee both only-{n}", outputs=MODEL) for n in "12")
    site.write({"out/README": b"a person's"})
    copy_output(site, first, "out")
    copy_output(site, second, "out")
    assert sorted(site.read("out")) == ["README", "_SUCCESS", "both", "only-2"]
    assert site.read("out")["both"] == b"2\n"
    copy_output(site, first, "out", task="another")
    assert sorted(site.read("out")) == ["README", "_SUCCESS", "both", "only-1", "only-2"]


@pytest.mark.parametrize("step", ["rm_file", "rm"])
def test_the_try_after_a_crash_leaves_no_earlier_file_and_no_draft(site, monkeypatch, step):
    first, second = (site.run(f"echo >${{outputs.model}}/shard-{n}", outputs=MODEL) for n in "12")
    copy_output(site, first, "out")
    remove = getattr(LocalFileSystem, step)

    def crashing(fs, path, **options):
        return remove(fs, path, **options) if path.endswith("_SUCCESS") else sys.exit()

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, step, crashing)
        with pytest.raises(SystemExit):
            copy_output(site, second, "out")
    copy_output(site, second, "out")
    assert sorted(path.name for path in (site.folder / "out").iterdir()) == ["_SUCCESS", "shard-2"]


def test_the_check_before_the_job_looks_at_the_folder_that_will_be_written(site, monkeypatch):
    site.write({"mounted/other": b"", "file": b""})
    monkeypatch.setattr(os, "access", lambda path, _: path != str(site.folder))
    Destination(open_with_fsspec(f"{site.folder}/mounted"), {"": 0}, "train", "empty").check_writable()
    with pytest.raises(PermissionError, match="/file is not a folder"):
        Destination(open_with_fsspec(f"{site.folder}/file/"), {}, "train", "empty").check_writable()


def test_a_job_that_resumes_keeps_what_the_one_before_it_wrote(site):
    for shard in "12":
        job = site.submit(replace(site.spec(f"touch ${{outputs.model}}/{shard}", outputs=MODEL), lineage="train/1"))
        job.wait(300)
    copy_output(site, job, "out")
    assert sorted(site.read("out")) == ["1", "2", "_SUCCESS"]


@pytest.mark.ssh
@pytest.mark.slow
def test_over_ssh_small_files_share_round_trips_and_a_dropped_link_is_waited_out(site_of, monkeypatch):
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    files = {f"{number % 7}/{number}": b"%d" % number for number in range(1000)}
    with start_sshd() as sshd, Relay(sshd.port) as relay:
        options = scheduler_client_type("local").options_type.parse({})
        site = site_of(client_for(Cluster("local", options, sshd.endpoint(port=relay.port))))
        site.write({f"data/{name}": data for name, data in files.items()})
        site.write({"large": (large := random.Random(0).randbytes(12 << 20))})
        spec = site.spec("cp -r ${inputs.data} ${inputs.large} ${outputs.model}", **DATA)
        job = site.submit(spec)
        assert job.wait(300).error is None
        before = relay.round_trips
        job.download("${outputs.model}/data", site.folder / "small")
        assert relay.round_trips - before < 25
        relay.cut_after = relay.received + (5 << 20)
        job.download("${outputs.model}/large", site.folder / "copy")
        assert relay.connections == 2
    assert site.read("small") == files
    assert (site.folder / "copy").read_bytes() == large


def test_on_ray_the_files_of_all_hosts_come_back(site_of, ray_lab):
    site = site_of(Ray(ray_lab).client(job_root=str(ray_lab.own_disk / "root"), exclusive=True))
    site.write({"data/sub/a": b"in\n", "large": (large := random.Random(0).randbytes(3 << 20))})
    script = """
        { cat ${inputs.data}/sub/a; hostname; } >${outputs.model}/$(hostname)
        cp ${inputs.large} ${outputs.model}/large
    """
    for spec in (site.spec(script, num_replicas=2, **DATA), site.spec("true", outputs=MODEL)):
        job = site.submit(replace(spec, lineage=str(site.folder)))  # The second resumes on only one of the hosts.
        assert job.wait(300).error is None
    copy_output(site, job, "out")
    copied = site.read("out")
    assert copied.pop("_SUCCESS")
    assert copied == {"ray-head": b"in\nray-head\n", "ray-worker": b"in\nray-worker\n", "large": large}

    with (site.folder / "large").open("wb") as file:
        file.truncate(101 << 20)
    with pytest.raises(InvalidJob, match=r'inputs\["large"\] holds 1 file, 101 MiB, and Ray takes 100 MiB'):
        site.submit(site.spec("true", **DATA))


def test_on_ray_a_sweeps_output_is_not_whole_without_the_host_of_an_earlier_jobs_item(site_of, ray_lab):
    site = site_of(Ray(ray_lab).client(job_root=str(ray_lab.own_disk / "root"), exclusive=True))
    for replicas, avoided in (2, ()), (1, ("ray-worker",)):
        spec = site.spec("hostname >${outputs.model}/${item}", each=[0, 1], num_replicas=replicas, outputs=MODEL)
        job = site.submit(replace(spec, lineage=str(site.folder), avoid_hosts=avoided))
        assert job.wait(300).error is None
    with ray_lab.stopped("worker"), pytest.raises(TransferFailed, match="ray-worker left the Ray cluster"):
        copy_output(site, job, "out")


@pytest.mark.parametrize(
    ("times", "is_private", "is_whole"),
    [((5, 5), True, True), ((5, 6), True, False), ((5,), True, False), ((5, 5), False, False)],
    ids=["a shared disk", "disks of their own", "one host cannot tell", "a folder that may have been copied to each"],
)
def test_on_ray_a_host_that_has_left_took_no_file_only_if_the_others_share_a_disk(times, is_private, is_whole):
    files = [{"weights": {"path": "/m/weights", "size": 1, "modified": time}} for time in times]
    answers = {n: (f"host{n}", {"path": "/m", "files": each, "problem": None}) for n, each in enumerate(files)}
    source = RayFileSource(Mock(run=lambda *_: answers), "job", lambda: {"host0", "gone"})
    assert (source.list_files(["/"], "m", is_private=is_private)["problem"] is None) == is_whole
