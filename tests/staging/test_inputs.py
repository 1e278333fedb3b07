"""Inputs are whole before a job is queued, and each version is sent once."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from airflow_torchx.client.garbage import collector_for
from airflow_torchx.exceptions import DiskFull, InvalidJob, TransferFailed
from airflow_torchx.runtime import transfer
from airflow_torchx.staging import inputs

SHOW = 'echo "${inputs.data}"; cat "$TORCHX_INPUT_DATA"/*.txt'


@pytest.fixture
def sent(monkeypatch):
    """The name of each file that reaches the cluster."""
    names, write_pieces = [], transfer.write_pieces

    def noting(draft, pieces):
        names.extend(Path(path).name for path, _, _, is_last in pieces if is_last)
        write_pieces(draft, pieces)

    monkeypatch.setattr(transfer, "write_pieces", noting)
    monkeypatch.setattr(inputs, "_BATCH_BYTES", 4)
    return names


def test_a_sweep_sends_an_input_once_and_a_new_version_again(site, sent):
    site.write({"data/a.txt": b"longer than a batch\n", "elsewhere/b.txt": b"linked\n"})
    (site.folder / "data/b.txt").symlink_to("../elsewhere/b.txt")
    with ThreadPoolExecutor() as pool:
        jobs = list(pool.map(lambda _: site.run(SHOW, inputs={"data": "data"}), range(3)))
    assert [list(job.logs())[1:] for job in jobs] == [["longer than a batch", "linked"]] * 3
    assert sent == ["a.txt", "b.txt"]

    site.write({"data/a.txt": b"LONGER THAN A BATCH\n"})
    assert list(site.run(SHOW, inputs={"data": f"file://{site.folder}/data/"}).logs())[1] == "LONGER THAN A BATCH"


def test_a_file_that_was_purged_from_the_cluster_is_sent_again(site, sent):
    site.write({"data/a.txt": b"a\n", "data/b.txt": b"b\n"})
    stored = Path(next(site.run(SHOW, inputs={"data": "data"}).logs()))
    assert not (stored / "a.txt").stat().st_mode & 0o222
    (stored / "a.txt").unlink()
    assert list(site.run(SHOW, inputs={"data": "data"}).logs())[1:] == ["a", "b"]
    assert sent == ["a.txt", "b.txt", "a.txt"]


def test_no_job_is_queued_with_an_input_that_changed_on_the_way(site):
    site.write({"data/a.txt": b"old\n"})
    spec = site.spec(SHOW, inputs={"data": "data"})
    site.write({"data/a.txt": b"new\n"})
    os.utime(site.folder / "data/a.txt", (1, 1))
    with pytest.raises(TransferFailed, match="'data' changed while it was read"):
        site.submit(spec)
    assert site.client.manifests() == []


def test_gc_takes_an_input_only_when_no_job_uses_it(site, tmp_path):
    site.write({"table.csv": b"a,b\n"})
    stored = Path(next(site.run("echo ${inputs.table}", inputs={"table": "table.csv"}).logs()))
    assert (stored.name, stored.read_bytes()) == ("table.csv", b"a,b\n")
    for path in (tmp_path / "root").rglob("*"):
        os.utime(path, (time.time() - 1000,) * 2, follow_symlinks=False)
    collector = collector_for(site.client)
    assert collector.find(500, checkpoints=False, needed=lambda jobs: [job["app_id"] for job in jobs]) == []
    deleted, _ = collector.delete(collector.find(500, checkpoints=False, needed=lambda _: ()), 500)
    assert "input" in [each.kind for each in deleted]
    assert not stored.exists()


@pytest.mark.parametrize("address", ["models/monday", "models"])
def test_an_output_that_is_partly_copied_is_no_input(site, address):
    site.write({"models/monday/config.json": b"{}", "models/monday/_temporary-torchx-1/2/weights": b"0"})
    with pytest.raises(TransferFailed, match=r"only partly copied.*_temporary-torchx-1$"):
        site.spec("true", inputs={"model": address})


def test_the_draft_of_a_single_file_is_passed_over(site):
    site.write({"tables/a.csv": b"a", "tables/_temporary-torchx-1/2": b"b"})
    assert site.spec("true", inputs={"tables": "tables"}).inputs["tables"].files == {"a.csv": 1}


def test_an_input_that_does_not_fit_leaves_no_half_file_on_the_full_disk(site, sent, monkeypatch, tmp_path):
    site.write({"data/a.txt": b"longer than a batch\n"})
    write_pieces = transfer.write_pieces

    def filling(draft, pieces):
        write_pieces(draft, pieces)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(transfer, "write_pieces", filling)
    with pytest.raises(DiskFull):
        site.submit(site.spec(SHOW, inputs={"data": "data"}))
    assert not list((tmp_path / "root").rglob("arriving.*"))


def test_an_objects_name_cannot_lead_out_of_its_input(site):
    fsspec.filesystem("memory").pipe_file("/bucket/data/../../outside", b"x")
    with pytest.raises(InvalidJob, match="whose name no file can have"):
        site.spec("true", inputs={"data": "memory://bucket/data"})


@pytest.mark.parametrize(
    ("script", "params", "words"),
    [
        ("true", {"inputs": {"data": "absent"}}, r'inputs\["data"\]=.*/absent. does not exist on the worker'),
        ("cat ${inputs.dta}", {"inputs": {"data": "a"}}, r"did you mean '\$\{inputs.data\}'"),
        ("cat ${input.data}", {"inputs": {"data": "a"}}, r"did you mean '\$\{inputs.data\}'"),
        ("cat ${outputs.model}", {}, "add it to the task's inputs or outputs"),
        ("true", {"env": {"A": "${inputs.data}"}}, "names no input or output"),
        ("true", {"inputs": ["a"]}, "write a dict"),
        ("true", {"inputs": {"my data": "a"}}, "has the name 'my data'"),
        ("true", {"inputs": {"a-b": "a", "A_B": "a"}}, "give the same variable"),
        ("true", {"inputs": {"data": None}}, "is no address"),
        ("true", {"inputs": {"data": "s3://key:hunter2@bucket/a"}}, r"^(?!.*hunter2).* holds a password"),
        ("true", {"outputs": {"a": "out", "b": "out/"}}, "2 outputs go to"),
        ("true", {"outputs": {"a": {"path": "x"}}}, "has the keys"),
        ("true", {"outputs": {"${checkpoint_dir}/../x": "out"}}, "leads up with"),
        ("true", {"outputs": {"a": {"path": "${checkpoints}/x", "to": "out"}}}, "a macro that is not known"),
    ],
)
def test_bad_input_is_refused(site, script, params, words):
    site.write({"a": b""})
    with pytest.raises(InvalidJob, match=words):
        site.spec(script, **params)


def test_a_shells_array_of_the_same_name_stays_text(site):
    spec = site.spec('echo "${inputs[0]}"', outputs={"model": "out"})
    assert spec.app.roles[0].args[1] == 'echo "$${inputs[0]}"'
