"""Budgets, bad hosts, and the ids that released keys must keep."""

import signal
from datetime import timedelta

import jinja2
import pytest

from airflow_torchx import Recovery
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.handle import app_id_of, is_ours
from airflow_torchx.models.recovery import hosts_to_avoid, may_resubmit, read_recovery
from airflow_torchx.worker.templating import rendered


def attempts(*kinds):
    return [{"kind": kind, "host": f"n{number}"} for number, kind in enumerate(kinds)]


@pytest.mark.parametrize(
    ("kinds", "again"),
    [
        (["preempted"], True),
        (["preempted", "preempted"], False),
        (["preempted", "time_limit", "time_limit"], True),
        (["stalled"], False),
        (["application"], False),
        (["out_of_memory"], False),
        (["cancelled"], False),
        ([None], False),
    ],
)
def test_each_kind_has_its_own_budget_and_a_bug_has_none(kinds, again):
    assert may_resubmit(Recovery(preempted=1, time_limit=2), attempts(*kinds)) is again
    assert not may_resubmit(None, attempts(*kinds))


def test_only_a_node_fault_excludes_its_host():
    history = attempts("node_failure", "application", "node_failure")
    assert hosts_to_avoid(Recovery(), history) == ("n2", "n0")
    assert hosts_to_avoid(Recovery(avoid_failed_nodes=False), history) == ()


def test_values_are_read_as_people_type_them():
    typed = Recovery(lost="2", checkpoint_signal="term", stall_timeout=timedelta(minutes=1), avoid_failed_nodes="false")
    assert typed == Recovery(lost=2, checkpoint_signal=signal.SIGTERM, stall_timeout=60, avoid_failed_nodes=False)


def test_a_signal_may_be_the_number_that_a_template_printed():
    assert Recovery(checkpoint_signal="15").checkpoint_signal == "SIGTERM"


@pytest.mark.parametrize(
    "wrong", [{"preempted": -1}, {"checkpoint_signal": "SIGKILL"}, {"checkpoint_signal": "SAVE"}, {"stall_timeout": 0}]
)
def test_a_wrong_value_is_refused_by_name(wrong):
    with pytest.raises(InvalidJob, match=f"Recovery.{next(iter(wrong))}="):
        Recovery(**wrong)


def test_a_template_is_read_once_it_is_rendered():
    late = Recovery(time_limit="{{ n }}", stall_timeout="{{ none }}")
    assert read_recovery(rendered(late, {"n": 5}, jinja2.Environment())) == Recovery(time_limit=5)
    for wrong in late, rendered(late, {"n": -1}, jinja2.Environment()):
        with pytest.raises(InvalidJob, match=r"Recovery\.time_limit="):
            read_recovery(wrong)


def test_a_key_keeps_its_app_id_in_every_release():
    assert app_id_of("Train model/2026") == "train-model-txe7b64a7aedb5d85755a6"
    assert all(is_ours(app_id_of(key)) for key in ("", "../..", "-rf", "日本", "x" * 999))
