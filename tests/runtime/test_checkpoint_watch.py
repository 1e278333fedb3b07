"""What the leader learns from a checkpoint folder."""

import os

import pytest

from airflow_torchx.runtime import checkpoint_watch
from airflow_torchx.runtime.checkpoint_watch import CheckpointWatch, Scan, change_time


def watched(folder, work):
    watch = CheckpointWatch(str(folder))
    watch.start()
    work(watch)
    watch.finish()
    return watch


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch/state.pt").write_text("1")
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/latest").symlink_to(tmp_path / "scratch")
    return tmp_path / "checkpoints"


@pytest.mark.parametrize(
    ("work", "progress"),
    [
        (lambda folder: (folder / "latest/state.pt").read_text(), False),
        (lambda folder: (folder / "empty").mkdir(), False),
        (lambda folder: (folder / "step-2.pt").touch(), True),
        (lambda folder: (folder / "latest/state.pt").write_text("22"), True),
        (lambda folder: os.utime(folder / "latest/state.pt", (0, 0)), True),  # As from a host whose clock is wrong.
    ],
)
def test_progress_is_a_change_to_a_file(folder, work, progress):
    watch = watched(folder, lambda _: work(folder))
    assert (watch.made_progress, watch.changed_at is not None) == (progress, progress)


def test_a_finished_item_is_progress(folder):
    assert watched(folder, CheckpointWatch.note_progress).made_progress is True


def test_nothing_is_claimed_of_a_folder_that_is_unused_or_too_large_or_not_seen_to_the_end(folder, monkeypatch):
    assert watched(folder / "missing", id).made_progress is None
    seen = []
    watched(folder, lambda watch: seen.append(watch.made_progress))
    assert seen == [None]
    monkeypatch.setattr(checkpoint_watch, "MAX_FILES", 3)
    assert watched(folder, id).made_progress is None


@pytest.mark.parametrize(("modified", "expected"), [(130, 130), (5, 100), (9000, 160)])
def test_the_file_servers_clock_counts_only_between_two_scans(modified, expected):
    assert change_time(Scan(1, True, 0, began=100), Scan(2, True, modified, began=159), now=160) == expected
