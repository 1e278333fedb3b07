"""Following logs through an API that has no offsets. A folder stands in for the dashboard, to try many histories."""

import os
import random
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torchx.backends.cluster_client import LogRange
from airflow_torchx.backends.planning import new_manifest
from airflow_torchx.backends.ray import job_file_reader
from airflow_torchx.backends.ray.external_jobs import DriverLog
from airflow_torchx.runtime.ray.job_files import PAGE, JobFiles
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.replica.output import LogFiles


class Followed:
    """A job's one log: its writer, its publisher, and a reader."""

    def __init__(self, folder):
        manifest = new_manifest("app", "ray", "app", {}, {"w": 1})
        self.folder, job = Path(folder), JobFolder(f"{folder}/job")
        self.files, self.publisher = LogFiles(job, "w/0"), JobFiles(str(folder), job, manifest)
        self.cached = job_file_reader.CachedJob(manifest, "node")
        self.written, self.fetched = b"", []

    def names(self, node, pattern):
        return [str(path) for path in self.folder.glob(pattern)]

    def file(self, node, name, lines=-1):
        path = self.folder / name
        data = path.read_bytes() if path.exists() else None
        if data and lines > 0:
            data = b"".join(data.splitlines(keepends=True)[-lines:])
        self.fetched += [] if name.endswith(".json") else [len(data or b"")]
        return data

    def write(self, size):
        data = os.urandom(size)
        self.written += data
        self.files.write("combined", data)
        self.files.flush()
        self.publisher.publish()

    def read(self, offset, limit=1 << 30, newest=False):
        job_file_reader.refresh(self, [self.cached])
        return job_file_reader.read(self, self.cached, LogRange("app", "w/0", offset, limit, newest=newest))


SIZES = st.sampled_from([1, 100, 5000, PAGE - 1, PAGE, PAGE + 1])


@settings(max_examples=25)
@given(st.lists(st.lists(SIZES, max_size=4), max_size=6), st.integers(0, 2 * PAGE), st.integers(1, 2 * PAGE))
def test_a_follower_fetches_each_byte_once_and_any_part_can_be_read(rounds, offset, limit):
    with tempfile.TemporaryDirectory() as folder:
        log, seen = Followed(folder), b""
        for sizes in rounds:
            for size in sizes:
                log.write(size)
            seen += log.read(len(seen)).data
        assert (seen == log.written, sum(log.fetched)) == (True, len(seen))
        assert log.read(offset, limit).data == seen[offset : offset + limit]
        assert log.read(offset, limit, newest=True).data == seen[offset:][-limit:]


def test_a_long_slow_log_takes_few_files_and_few_requests(tmp_path):
    log, seen, chance = Followed(tmp_path), b"", random.Random(0)
    for _ in range(20):
        for _ in range(chance.randrange(1, 80)):
            log.write(10)
        before = len(log.fetched)
        seen += log.read(len(seen)).data
        assert len(log.fetched) - before <= 3
    assert (seen, sum(log.fetched)) == (log.written, len(seen))
    assert len(list(tmp_path.glob("torchx/app/0/*"))) <= 513
    assert log.read(10).data == seen[10:]


def test_anothers_log_is_followed_without_fetching_it_again_and_repeats_lose_no_line(tmp_path):
    log, seen, written = Followed(tmp_path), b"", b""
    driver = DriverLog(log, "node", "theirs")
    steps = [b"".join(b"step %d\n" % n for n in range(20000)), b"", b"half", b" a line\n", b"same\n" * 300, b"same\n"]
    for step in steps:
        written += step
        (tmp_path / "job-driver-theirs.log").write_bytes(written)
        seen += driver.read(LogRange("theirs", "driver/0", len(seen), 1 << 20, newest=True)).data
        assert seen == written
        assert b"same" in step or sum(log.fetched) < 1.1 * len(written)


def test_an_ended_jobs_log_is_kept_about_once(tmp_path):
    log = Followed(tmp_path)
    for _ in range(300):
        log.write(100)
    log.publisher.publish(last=True)
    assert sum(path.stat().st_size for path in tmp_path.glob("torchx/app/0/*")) < 1.4 * len(log.written)
    assert log.read(5000).data == log.written[5000:]
