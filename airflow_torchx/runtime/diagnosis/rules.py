"""Applying the user's ``failure_rules``, which come before the signatures."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from airflow_torchx.runtime.diagnosis.lines import shortened
from airflow_torchx.runtime.diagnosis.reason import MAX_MESSAGE
from airflow_torchx.runtime.plan import FailureRule
from airflow_torchx.runtime.record import Failure

#: The lines at the end of each stream in which a pattern is looked for.
_LAST_LINES = 200
#: Seconds for all patterns together. Each has one second of CPU time.
_SECONDS = 10.0
# Only the end of its process surely stops a search. The timer's signal does that.
_SEARCH = """
import json, re, signal, sys
patterns, lines = json.load(sys.stdin)
for pattern in patterns:
    signal.setitimer(signal.ITIMER_VIRTUAL, 1)
    found = next(filter(re.compile(pattern).search, lines), None)
    print(json.dumps(found), flush=True)
    if found is not None:
        break
"""


def apply(
    rules: Sequence[FailureRule], error: Failure, exit_code: int, streams: Sequence[str], notes: list[str]
) -> None:
    """Give the error the kind of the first rule that matches.

    :param exit_code: The replica's, which may differ from that of the rank in the error.
    :param notes: Gets a line for the task log about each pattern that was given up.
    """
    fitting = [rule for rule in rules if rule["exit_code"] in (None, exit_code, error["exit_code"])]
    lines = [error["message"], *(line for text in streams for line in reversed(text.splitlines()[-_LAST_LINES:]))]
    found = _search([rule["pattern"] for rule in fitting if rule["pattern"]], lines, notes)
    for rule in fitting:
        line = next(found) if rule["pattern"] else ""
        if line is not None:
            _follow(rule, error, line.strip())
            return


def _follow(rule: FailureRule, error: Failure, line: str) -> None:
    if rule["kind"] != error["kind"]:
        error["kind"], error["hint"] = rule["kind"], None
        error["memory"] = "host" if rule["kind"] == "out_of_memory" else None
    error["hint"] = rule["hint"] or error["hint"]
    if line not in error["message"] and error["message"] not in line:
        error["message"] = shortened(f"{error['message']} (a failure rule matched: {line})", MAX_MESSAGE)


def _search(patterns: list[str], lines: list[str], notes: list[str]) -> Iterator[str | None]:
    """Yield the first line that each pattern matches, or None."""
    deadline = time.monotonic() + _SECONDS
    while patterns:
        answers = _ask(patterns, lines, deadline - time.monotonic())
        yield from answers
        patterns = patterns[len(answers) :]
        if patterns:
            notes.append(f"Skipped the failure rule {patterns.pop(0)!r}: it is too slow, or this host cannot run it")
            yield None


def _ask(patterns: list[str], lines: list[str], seconds: float) -> list[str | None]:
    """Return the answers that a process gave before it ended."""
    if seconds <= 0:
        return []
    command, given = [sys.executable, "-I", "-S", "-c", _SEARCH], json.dumps([patterns, lines]).encode()
    try:
        output = subprocess.run(command, input=given, capture_output=True, timeout=seconds, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [json.loads(line) for line in output.split(b"\n")[:-1]]
