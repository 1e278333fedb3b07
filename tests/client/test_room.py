"""How tasks that wait at a limit take turns."""

import asyncio
import tempfile
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from airflow_torchx.client import room
from airflow_torchx.exceptions import ClusterUnreachable
from tests import bare


def turns_after(*listings, every=10):
    """Return how many turns each listing gives. In one, a capital letter is a job that counts."""
    turns, given = room.Turns(), []
    for number, listing in enumerate(listings):
        turns.update({job.lower(): job.isupper() for job in listing}, number * every, interval=10)
        given.append(sum(iter(turns.take, False)))
    return given


@pytest.mark.parametrize(
    ("listings", "turns"),
    [
        (["AB", "AB", "aB", "aB", "B"], [0, 0, 1, 0, 0]),
        (["AB", "B"], [0, 1]),
        (["A", "Abc"], [0, 2]),
        (["abcdefghZ"], [5]),
        (["A"] * 13, [0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1]),
        (["A"] * 6 + ["ABC"], [0, 0, 0, 0, 0, 0, 5]),
    ],
    ids=["one ends", "one is dropped", "two come and go", "the first listing", "nothing changes", "the queue grows"],
)
def test_there_is_a_turn_for_each_job_that_leaves_and_a_few_more(listings, turns):
    assert turns_after(*listings) == turns


@pytest.fixture
def clock(monkeypatch, tmp_path):
    clock = SimpleNamespace(now=1000.0, time=lambda: clock.now)
    monkeypatch.setattr(room, "time", clock)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return clock


@pytest.fixture
def client():
    return SimpleNamespace(cluster=bare.cluster("slurm", outage_limit=100), counted_jobs=Mock())


def test_a_thousand_tasks_cost_one_listing_in_each_interval_and_one_try_for_each_free_place(clock, client):
    tries = []
    for jobs in ({"1": True, "2": True, "3": True}, {"1": False, "2": False, "3": True}):
        client.counted_jobs.return_value = jobs
        tries.append(sum(room.take_turn(client, 10) for _ in range(1000)))
        clock.now += 10
    assert (tries, client.counted_jobs.call_count) == ([0, 2], 2)


def test_deferred_tasks_get_their_turns_in_order(clock, client):
    async def wait_for_two():
        waiting = [asyncio.create_task(room.wait_for_turn_async(client, 10)) for _ in range(1000)]
        await waiting[1]
        done = [number for number, each in enumerate(waiting) if each.done()]
        for each in waiting:
            each.cancel()
        return done

    client.counted_jobs.return_value = {"1": False, "2": False, "3": True}
    assert (asyncio.run(wait_for_two()), client.counted_jobs.call_count) == ([0, 1], 1)


def test_an_outage_gives_no_turns_and_ends_every_wait_at_its_limit(clock, client):
    client.counted_jobs.side_effect = ClusterUnreachable("the controller is down")
    for _ in range(10):
        assert not room.take_turn(client, 10)
        clock.now += 10
    for _ in range(3):
        with pytest.raises(ClusterUnreachable, match="the controller is down"):
            room.take_turn(client, 10)
    assert client.counted_jobs.call_count == 11
