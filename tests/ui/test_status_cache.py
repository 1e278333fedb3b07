"""How open pages share a scheduler. The clock is the test's, so that minutes take no time."""

import asyncio
import threading

import pytest
from torchx.specs import AppState

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.status import JobStatus
from airflow_torchx.ui import status_cache
from airflow_torchx.ui.status_cache import PERIOD, StatusCache


class CountingScheduler:
    def __init__(self, state=AppState.RUNNING):
        self.state, self.polls, self.now = state, [], 0.0
        self.awake = threading.Event()
        self.awake.set()

    def statuses(self, app_ids):
        self.polls.append(app_ids)
        self.awake.wait()
        if self.state is None:
            raise ClusterUnreachable("down")
        return {app_id: JobStatus(app_id, self.state) for app_id in app_ids}


def polls_in_a_minute(tabs, state=AppState.RUNNING):
    """Each tab shows the job that it names, and asks every two seconds, at a moment of its own."""
    scheduler = CountingScheduler(state)

    async def minute():
        cache = StatusCache(scheduler, lambda: scheduler.now)
        for second in range(0, 60, 2):
            for number, app_id in enumerate(tabs):
                scheduler.now = second + 2 * number / len(tabs)
                await asyncio.gather(cache.statuses([app_id]), cache.statuses([app_id]), return_exceptions=True)

    asyncio.run(minute())
    return scheduler.polls


@pytest.mark.parametrize("state", [AppState.RUNNING, None], ids=["running", "unreachable"])
def test_ten_tabs_poll_no_more_than_one(state):
    assert len(polls_in_a_minute(["job"] * 10, state)) == len(polls_in_a_minute(["job"], state)) == 60 / PERIOD


def test_tabs_on_different_jobs_share_one_poll():
    jobs = [f"job{n}" for n in range(10)]
    polls = polls_in_a_minute(jobs)
    assert len(polls) == 60 / PERIOD + 9
    assert polls[-1] == jobs


def test_an_ended_job_is_asked_about_once():
    assert len(polls_in_a_minute(["job"] * 10, AppState.SUCCEEDED)) == 1


def test_a_silent_cluster_is_reported_and_gets_no_second_question(monkeypatch):
    monkeypatch.setattr(status_cache, "_TIMEOUT", 0.01)
    scheduler = CountingScheduler()
    scheduler.awake.clear()

    async def ask():
        cache = StatusCache(scheduler, lambda: scheduler.now)
        try:
            for scheduler.now in range(0, 60, 10):
                with pytest.raises(ClusterUnreachable, match="no answer"):
                    await cache.statuses(["job"])
        finally:
            scheduler.awake.set()
        monkeypatch.setattr(status_cache, "_TIMEOUT", 60)
        return await cache.statuses(["job"])

    assert asyncio.run(ask())["job"].state == AppState.RUNNING
    assert len(scheduler.polls) == 1
