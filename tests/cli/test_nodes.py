"""`airflow torchx nodes`, with the Variable in memory. `tests/recovery/test_bad_hosts.py` runs it on a database."""

import time

import pytest

from airflow_torchx.models import quarantine

NAME = "torchx_nodes.cluster"


@pytest.fixture
def variables(monkeypatch):
    hosts = quarantine.with_failures({}, {"freed": "down"}, "job-0", time.time() - 7200, 3600)
    hosts = quarantine.with_failures(
        hosts, {"n1": "\x1b[31mGPU is lost\nmore", "n2": "down"}, "job-1", time.time(), 9000
    )
    stored = {NAME: quarantine.encode(hosts)}
    monkeypatch.setattr("airflow_torchx.cli.nodes.get_variable", stored.get)
    monkeypatch.setattr("airflow_torchx.cli.nodes.set_variable", lambda name, value, _: stored.update({name: value}))
    return stored


def test_the_table_has_each_held_host_with_its_count_and_cause(torchx, variables):
    header, first, second = (line.split() for line in torchx("nodes").out.splitlines())
    assert (header[:2], first[:2], first[-4:], second[0]) == (
        ["HOST", "COUNT"],
        ["n1", "1"],
        ["2h", "GPU", "is", "lost"],
        "n2",
    )


def test_releasing_an_unknown_host_is_an_error_and_frees_no_other(torchx, variables):
    assert "'n9' is not in quarantine" in torchx("nodes", "--release", "n1", "--release", "n9").error
    assert [each["host"] for each in torchx("nodes", "--release", "n2", "-o", "json").json] == ["n1"]


def test_a_damaged_list_is_a_warning(torchx, variables):
    variables[NAME] = variables[NAME][:-9]
    done = torchx("nodes", "-o", "json")
    assert (done.error, done.json, "is damaged" in done.err) == (None, [], True)
