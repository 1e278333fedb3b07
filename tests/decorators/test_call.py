"""A function as a job, below Airflow."""

import enum
import functools
import json
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import pytest

from airflow_torchx.decorators.call import Call
from airflow_torchx.exceptions import InvalidJob
from tests.launchers.harness import HOSTILE, build, run

RATE = 0.5


@pytest.fixture
def call(node_python):
    def run_function(function, *args, expected="SUCCEEDED", **keywords):
        return run(expected=expected, entrypoint=node_python, launcher=Call(function, args, keywords))

    return run_function


def test_arguments_arrive_as_they_were_sent(call):
    def describe(*args, **keywords):
        return repr((args, keywords))

    moment = datetime(2026, 1, 2, 3, tzinfo=timezone.utc)
    args = (HOSTILE, {1: (2, {3}), "dict": None}, b"\xff", float("inf"), Path("/a"), Decimal("0.1"))
    keywords = {"at": moment, "on": date(2026, 1, 2), "after": timedelta(days=1, microseconds=5)}
    assert call(describe, *args, **keywords)["result"] == describe(*args, **keywords)


def test_only_the_body_needs_to_stand_alone(call):
    def scaled(depth: enum.Enum, rate: Decimal = RATE, *, unit=RATE * 2) -> json.JSONDecoder:
        from dataclasses import dataclass

        @dataclass
        class Note:
            text: str = """first
  second"""
            size = len(text)

        return scaled(depth - 1) if depth else [rate, unit, Note().text]

    assert call(scaled, 2)["result"] == [0.5, 1.0, "first\n  second"]


def test_a_coroutine_is_awaited(call):
    async def later():
        import asyncio

        return await asyncio.sleep(0, "done")

    assert call(later)["result"] == "done"


def test_a_traceback_shows_the_users_own_lines(call):
    def divide(number):
        # A comment keeps its line.
        return 1 / number

    error = call(divide, 0, expected="FAILED")["error"]
    assert error["message"] == "ZeroDivisionError: division by zero"
    frame = f'  File "{__file__}", line {divide.__code__.co_firstlineno + 2}, in divide'
    assert error["traceback"].splitlines()[1:3] == [frame, "    return 1 / number"]


def test_a_return_value_that_is_not_json_fails_the_job_and_says_so(call):
    def opaque():
        return {"model": object()}

    assert "what opaque() returned is not JSON" in call(opaque, expected="FAILED")["error"]["message"]


def uses_the_module():
    return [json.dumps(RATE) for _ in range(2)]


def enclosing(size):
    def encloses():
        return size

    return encloses


def generates():
    yield 1


def takes(value):
    return value


def holding_itself():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize(
    ("function", "args", "complaint"),
    [
        (uses_the_module, [], r"uses_the_module\(\) uses 'RATE', 'json' from outside itself"),
        (enclosing(1), [], "uses 'size' from outside itself"),
        (functools.cache(takes), [1], "has a decorator below @task.torchx"),
        (lambda: 1, [], "write it with def"),
        (generates, [], "is a generator"),
        (takes, [], "missing a required argument"),
        (takes, [{"a": [json]}], r"takes\(\)'s argument 1 holds a module, which cannot be sent"),
        (takes, [holding_itself()], "nested deeper than 64"),
        (takes, ["x" * (5 << 20)], "over 4 MiB"),
    ],
    ids=range(9),
)
def test_what_cannot_be_sent_is_refused(function, args, complaint):
    with pytest.raises(InvalidJob, match=complaint):
        build(entrypoint="python3", launcher=Call(function, args, {}))
