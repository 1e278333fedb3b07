"""The processes of one host share what a scheduler says."""

import fcntl
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import pytest

from airflow_torchx.backends import poll_cache
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.cluster import Endpoint
from tests.bare import cluster


def answer(asked, *, down):
    def ask():
        with asked.open("a") as file:
            print(os.getpid(), file=file)
        if down:
            raise ClusterUnreachable("no route")
        return "a listing"

    try:
        with poll_cache.answers_up_to(600):
            return poll_cache.shared(cluster("slurm"), str(asked), ask, suits=lambda _: True)
    except ClusterUnreachable as outage:
        return str(outage)


@pytest.mark.parametrize(("down", "heard"), [(False, "a listing"), (True, "no route")])
def test_of_processes_that_ask_at_once_only_one_reaches_the_scheduler(tmp_path, down, heard):
    with ProcessPoolExecutor(8, get_context("fork")) as pool:
        answers = [pool.submit(answer, tmp_path / "asked", down=down) for _ in range(32)]
    assert {each.result() for each in answers} == {heard}
    assert len((tmp_path / "asked").read_text().split()) == 1


def test_a_process_that_never_gets_its_answer_holds_the_others_up_only_for_a_while(tmp_path, monkeypatch):
    monkeypatch.setattr(poll_cache, "_MAX_WAIT", 0.1)
    with poll_cache._open(cluster("slurm"), str(tmp_path / "asked")) as stopped:
        fcntl.flock(stopped, fcntl.LOCK_EX)
        assert answer(tmp_path / "asked", down=False) == "a listing"


def test_hosts_of_one_name_behind_different_jump_hosts_share_nothing(tmp_path):
    def ask_through(jump):
        where = replace(cluster("slurm"), endpoint=Endpoint("login", extra={"jump_hosts": jump}))
        return poll_cache.shared(where, str(tmp_path), lambda: jump, suits=lambda _: True)

    with poll_cache.answers_up_to(600):
        assert [ask_through(jump) for jump in ("east", "west")] == ["east", "west"]
