"""The user's own rules, from the task and the connection to the job's error."""

import re

import pytest

from airflow_torchx.exceptions import InvalidJob, TransientFailure
from airflow_torchx.models.status import exception_for
from airflow_torchx.runtime.diagnosis import rules
from airflow_torchx.runtime.replica import cause
from tests.launchers.harness import build, run


def judged(given, stderr, exit_code=1, stdout=""):
    error, notes = cause.explain(exit_code, stderr, stdout), []
    rules.apply(build(entrypoint="true", failure_rules=given).failure_rules, error, exit_code, (stderr, stdout), notes)
    return error, notes


def test_the_tasks_rules_come_before_the_connections_and_give_the_exception_its_hint():
    sites = [{"exit_code": 75, "kind": "node_failure"}, {"exit_code": 76, "kind": "preempted"}]
    connection = {"extra": {"scheduler": "local", "failure_rules": sites}}
    own = [{"exit_code": 75, "kind": "transient", "hint": "Wait for a licence."}]
    task = {"expected": "FAILED", "entrypoint": "sh", "failure_rules": own}
    exception = exception_for(run(connection, args=["-c", "exit 75"], **task)["error"])
    assert isinstance(exception, TransientFailure)
    assert str(exception).splitlines()[1] == "Hint: Wait for a licence."
    assert run(connection, args=["-c", "exit 76"], **task)["error"]["kind"] == "preempted"


def test_an_item_gets_the_same_cause_and_rules():
    program = "echo 'fit: error: no licence' >&2; echo 'make: *** [all] Error 1' >&2; exit 2"
    given = [{"pattern": "no licence", "kind": "transient"}]
    error = run(expected="FAILED", entrypoint="sh", args=["-c", program], each=[1], failure_rules=given)["error"]
    assert (error["kind"], error["message"]) == ("transient", "item 0: exited with code 2: fit: error: no licence")


def test_a_rule_comes_before_a_signature_and_shows_the_line_that_it_matched():
    error, _ = judged([{"pattern": "loss is NaN", "kind": "application"}], "x: Stale file handle", stdout="loss is NaN")
    assert (error["kind"], error["hint"]) == ("application", None)
    assert error["message"].endswith("(a failure rule matched: loss is NaN)")


@pytest.mark.parametrize(("exit_code", "stderr", "kind"), [(3, "Busy", "transient"), (4, "busy", ""), (3, "no", "")])
def test_a_rule_with_a_code_and_a_pattern_needs_both(exit_code, stderr, kind):
    given = [{"exit_code": "3", "pattern": re.compile("busy", re.IGNORECASE), "kind": "transient"}]
    assert judged(given, stderr, exit_code)[0]["kind"] == (kind or "application")


def test_a_rule_keeps_which_memory_ran_out():
    given = '[{"exit_code": 1, "kind": "out_of_memory"}]'
    assert [judged(given, text)[0]["memory"] for text in ("CUDA out of memory", "no room")] == ["gpu", "host"]


def test_a_pattern_that_would_never_end_is_skipped_and_the_next_rule_applies():
    given = [{"pattern": "(a+)+$", "kind": "node_failure"}, {"pattern": "!", "kind": "transient"}]
    error, notes = judged(given, "a" * 100 + "!")
    assert error["kind"] == "transient"
    assert "Skipped the failure rule '(a+)+$'" in notes[0]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([{"exit_code": 1, "kind": "transeint"}], "did you mean 'transient'"),
        ([{"exit_code": 1}], "failure_rules[0] has no kind"),
        ([{"kind": "transient"}], "has nothing to match"),
        ([{"pattern": "", "kind": "transient"}], "has nothing to match"),
        ([{"pattern": "(", "kind": "transient"}], "is not a regular expression"),
        ([{"pattern": "a{99999999999999999999}", "kind": "transient"}], "is not a regular expression"),
        ([{"pattern": "a" * 1001, "kind": "transient"}], "is longer than 1,000 characters"),
        ([{"exit_code": 0, "kind": "transient"}], "from 1 to 255"),
        ([{"exit_code": -9, "kind": "transient"}], "128 plus its number"),
        ([{"exitcode": 1, "kind": "transient"}], "did you mean 'exit_code'"),
        (["loss is NaN"], "is not a list of dicts"),
        ([{"exit_code": 1, "kind": "transient"}] * 101, "keep it to 100"),
    ],
)
def test_a_bad_rule_is_refused_on_the_task_and_on_the_connection(given, words):
    with pytest.raises(InvalidJob, match=re.escape(words)):
        build(entrypoint="true", failure_rules=given)
    with pytest.raises(InvalidJob, match=re.escape(words)):
        build({"extra": {"scheduler": "local", "failure_rules": given}}, entrypoint="true")
