"""A file system whose client caches look-ups and sizes, or lacks hard links or shared locks."""

import errno
import fcntl
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.handle import Handle
from airflow_torchx.runtime import atomic_files, remote_ops
from airflow_torchx.runtime.record import JobFolder
from tests.bare import client, finish, shell


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_log_is_read_to_its_end_though_its_folder_was_missing_and_then_its_size_was_cached(cached_disk):
    def read():
        return remote_ops.read([(f"{cached_disk.client}/replicas/w.0/log", 0, 100, False)])

    log = cached_disk.server / "replicas/w.0/log"
    assert read() == [(0, b"", 0)]
    log.parent.mkdir(parents=True)
    log.write_text("one\n")
    assert read() == [(0, b"one\n", 4)]
    log.write_text("one\ntwo\n")
    assert read() == [(0, b"one\ntwo\n", 8)]


def test_a_node_that_has_cached_no_withdrawal_sees_one(cached_disk):
    folder = JobFolder(str(cached_disk.client))
    assert not folder.is_withdrawn()
    assert not os.path.exists(folder.withdrawn)
    (cached_disk.server / "withdrawn").write_text("cancelled")
    assert not os.path.exists(folder.withdrawn)
    assert folder.is_withdrawn()
    assert atomic_files.read(folder.withdrawn) == "cancelled"


def test_a_node_that_has_cached_no_claim_does_not_take_it(cached_disk):
    claim = JobFolder(str(cached_disk.client)).claim
    assert not os.path.exists(claim)
    (cached_disk.server / "claim").write_text("1")
    atomic_files.write(claim, b"2", replace=False)
    assert atomic_files.read(claim) == "1"


@pytest.mark.parametrize("call", ["lstat", "listdir", "open"])
def test_a_stale_handle_is_an_outage_and_not_the_end_of_a_log(monkeypatch, call):
    job, _ = finish(client("local"), shell("echo line"))
    lines = client("local").lines(Handle.parse(job.handle).app_id, "worker/0")
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing_with(errno.ESTALE))
        with pytest.raises(ClusterUnreachable, match="Stale"):
            next(lines)


def test_a_job_runs_and_is_watched_without_hard_links_or_locks(monkeypatch):
    monkeypatch.setattr(os, "link", failing_with(errno.EPERM))
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.ENOSYS))
    job, status = finish(client("local"), shell("sleep 1; echo 7 > $TORCHX_RESULT_FILE"))
    job.cancel()
    assert (status.state.name, status.result) == ("SUCCEEDED", 7)
    assert Path(status.job_dir, "withdrawn").read_text() == "cancelled"


def test_the_first_writer_wins_without_hard_links(monkeypatch, tmp_path):
    def claim(number):
        atomic_files.write(path, b"%d" % number, replace=False)
        return atomic_files.read(path) == str(number)

    monkeypatch.setattr(os, "link", failing_with(errno.ENOTSUP))
    with ThreadPoolExecutor(8) as threads:
        for attempt in range(20):
            path = f"{tmp_path}/{attempt}"
            assert sum(threads.map(claim, range(8))) == 1


def test_a_second_submitter_of_a_key_spoils_nothing_for_the_first_ones_job(tmp_path):
    folder = JobFolder(str(tmp_path))
    remote_ops.stage(folder.path, {"token": "first"}, {folder.receipt: b"1"})
    remote_ops.stage(folder.path, {"token": "second"}, {})
    remote_ops.unstage(folder.path)
    assert json.loads(atomic_files.read(folder.plan)) == {"token": "first"}
