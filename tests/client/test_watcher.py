"""Following jobs: each line once, floods thinned, outages waited out, and one poller for all."""

import asyncio
import json
import os
import shutil
import threading
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchx.specs import AppState

from airflow_torchx.backends.cluster_client import LogChunk
from airflow_torchx.backends.local.client import LocalClient
from airflow_torchx.client.logs import LogReader, tails
from airflow_torchx.client.poller import follow_async
from airflow_torchx.client.watcher import Watch, follow, poll
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.handle import Handle
from airflow_torchx.runtime import atomic_files, folder_reader
from tests.bare import client, cluster, finish, role, shell, submit, wait_for_line
from tests.labs import wait_until


def watch(job, cursor=None, **more):
    return Watch(Handle.parse(job.handle).app_id, cursor, interval=0.25, **more)


def output(updates):
    return [line for update in updates for line in update.lines if line.startswith("[")]


@given(st.lists(st.text("aé ")), st.lists(st.tuples(st.integers(0, 9), st.booleans())))
def test_each_line_shows_once_however_polls_and_hand_overs_cut_the_log(lines, polls):
    log = "".join(f"{line}\n" for line in lines).encode()
    reader, shown, written = LogReader("app", {}), [], 0
    for growth, handed_over in [*polls, (len(log), False)]:
        reader = LogReader("app", reader.offsets) if handed_over else reader
        written = min(written + growth, len(log))
        (part,) = reader.log_ranges(["w/0"])
        shown += reader.new_lines("w/0", LogChunk(part.offset, log[part.offset : written], written), last=False)
    assert shown == [f"[w/0] {line}" for line in lines]


def test_a_cursor_carries_on_in_another_process():
    job = submit(client("local"), shell("for i in {1..30}; do echo $i; sleep 0.03; done; printf end"))
    updates, cursor = [], None
    while not (updates and updates[-1].status.ended):
        current = watch(job, cursor)
        updates += poll(client("local"), [current])
        cursor = json.loads(json.dumps(current.cursor))
    assert output(updates) == [f"[worker/0] {line}" for line in (*range(1, 31), "end")]


def test_a_flood_is_thinned_with_a_notice_and_its_end_is_kept():
    job, _ = finish(client("local"), role("seq", 1_000_000))
    notice, *lines = output(follow(client("local"), watch(job)))
    assert "bytes left out" in notice
    numbers = [int(line.split()[1]) for line in lines]
    assert numbers[-1] == 1_000_000
    assert all(b - a == 1 for a, b in pairwise(numbers))
    assert sum(1 for _ in job.logs()) == 1_000_000


def test_the_tails_of_many_replicas_fit_xcom_and_start_with_the_culprit():
    script = "seq 50000; [ $TORCHX_REPLICA_ID = 2 ] && exit 1; sleep 600"
    logs = finish(client("local"), shell(script, replicas=4))[1].to_dict(log_lines=50_000)["logs"]
    assert next(iter(logs)) == "worker/2"
    assert logs["worker/2"].endswith("49999\n50000")
    assert 30_000 < sum(len(text.encode()) for text in logs.values()) <= 64 * 1024


def test_the_names_of_thousands_of_replicas_do_not_crowd_xcom():
    local = client("local")
    status = finish(local, shell("echo last words; exit 1"))[1]
    others = [{**status.replicas[0], "role": "reader", "replica": number} for number in range(16_383)]
    logs = tails(local, replace(status, replicas=[*others, *status.replicas]), 100)
    assert list(logs.items())[:2] == [("worker/0", "last words"), ("reader/0", "")]
    assert len(json.dumps(logs)) <= 64 * 1024


def test_a_disk_that_goes_away_is_an_outage_and_not_an_outcome(tmp_path):
    root = tmp_path / "root"
    job, _ = finish(client("local", job_root=str(root)), role("true"))
    root.rename(tmp_path / "unmounted")
    status = job.status()
    assert (status.state, "cannot be read" in status.reason) == (AppState.UNKNOWN, True)
    (tmp_path / "unmounted").rename(root)
    assert job.status().state == AppState.SUCCEEDED


def test_a_record_from_a_later_release_is_not_guessed_at():
    job, status = finish(client("local"), role("true"))
    path = Path(status.job_dir, "status.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 2}))
    assert (job.status().state, "upgrade" in job.status().reason) == (AppState.UNKNOWN, True)


def test_an_outage_is_told_once_and_raised_at_its_limit(monkeypatch):
    def down(self, app_ids):
        raise ClusterUnreachable("no route")

    monkeypatch.setattr(LocalClient, "list_jobs", down)
    lines = []
    with pytest.raises(ClusterUnreachable, match=r"no route.*outage_limit"):  # noqa: PT012
        for update in follow(client("local", outage_limit=2), Watch("any")):
            lines += update.lines
    assert lines == ["No answer from the cluster: no route. Waiting for up to 2 s"]


def test_triggers_share_their_rounds_and_a_dead_cluster_delays_no_other(monkeypatch, tmp_path):
    jobs = [finish(client("local"), role("echo", number))[0] for number in range(5)]
    rounds, release, list_jobs = [], threading.Event(), LocalClient.list_jobs

    def counted(self, app_ids):
        if self.cluster.options.job_root:
            release.wait(120)
        else:
            rounds.append(len(app_ids))
        return list_jobs(self, app_ids)

    async def lines(job, where):
        return output([update async for update in follow_async(where, watch(job))])

    async def both():
        stuck = asyncio.create_task(lines(jobs[0], cluster("local", job_root=str(tmp_path))))
        found = await asyncio.gather(*(lines(job, cluster("local")) for job in jobs))
        assert not stuck.done()
        release.set()
        await stuck
        return found

    monkeypatch.setattr(LocalClient, "list_jobs", counted)
    assert asyncio.run(both()) == [[f"[worker/0] {number}"] for number in range(5)]
    assert rounds == [5]


def test_a_silent_job_has_no_file_read_until_its_record_changes(monkeypatch):
    local, read = client("local"), []
    job = submit(local, shell("echo started; exec sleep 300"))
    wait_for_line(job, "started")
    followed = watch(job)
    wait_until(lambda: output(poll(local, [followed])))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", lambda *args: read.append(args))
        patch.setattr(folder_reader, "_survey", lambda *args: read.append(args))
        assert (poll(local, [followed])[0].status.state, read) == (AppState.RUNNING, [])
    path = Path(job.status().job_dir, "status.json")
    atomic_files.write(str(path), json.dumps({**json.loads(path.read_text()), "restarts": 7}).encode())
    assert poll(local, [followed])[0].status.restarts == 7
    job.cancel()


def test_jobs_with_more_to_read_than_a_round_takes_are_left_to_the_next(monkeypatch):
    local = client("local")
    jobs = [submit(local, shell(f"echo job {number}; exec sleep 300")) for number in range(3)]
    for job in jobs:
        wait_for_line(job, "job")
    wait_until(lambda: all(job.status().replicas[0]["state"] == "RUNNING" for job in jobs))
    monkeypatch.setattr("airflow_torchx.backends.disk_store._MAX_BATCH_BYTES", len("job 0\n") + 1)
    watches = [watch(job) for job in jobs]
    assert [output(poll(local, watches)) for _ in range(2)] == [
        ["[worker/0] job 0", "[worker/0] job 1"],
        ["[worker/0] job 2"],
    ]
    for job in jobs:
        job.cancel()


def test_a_job_that_was_seen_and_then_deleted_is_not_taken_for_one_that_was_lost():
    job, status = finish(client("local"), role("true"))
    shutil.rmtree(status.job_dir)
    assert not job.status().exists


def test_a_client_does_not_remember_every_job_that_it_has_seen(monkeypatch):
    monkeypatch.setattr("airflow_torchx.backends.disk_store._MAX_IDLE_JOBS", 1)
    local = client("local")
    jobs = [finish(local, role("true"))[0] for _ in range(4)]
    assert len(local.store._cache) <= 2
    assert {job.status().state for job in jobs} == {AppState.SUCCEEDED}


def test_a_cursor_from_a_later_release_shows_the_log_from_its_start():
    job, _ = finish(client("local"), role("echo", "all"))
    assert output(follow(client("local"), watch(job, {"version": 2, "offsets": ["other"]}))) == ["[worker/0] all"]
