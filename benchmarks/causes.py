"""The model-labelled failures of tests/runtime/failures, each a job on `local` that prints the failure's stdout, then
its stderr, and ends with its exit code or signal. The line is right if the job's `error.message` contains the labelled
fragment. A bug is taken for the cluster's fault if its label is `application` and its kind is `node_failure` or
`transient`. The release runs the same jobs. The last line of stderr calls everything `application`. The held-out fifth
was kept aside while the code was written. Wrong answers on the development set are named on stderr.
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.table import Row
from tests.labs import ROOT, run
from tests.runtime.failures import HELD_OUT, Failure, development, load

RELEASE = "4536335"
#: Runs in the root of either version, and so imports that version's package.
REPLAY = """
import json, sys
from pathlib import Path
from torchx.specs import AppDef, Resource, Role
from airflow_torchx.hooks import TorchXHook

PROGRAM = 'printf %s "$1"; printf %s "$2" >&2; ulimit -c 0; if [ "$3" -lt 0 ]; then kill "$3" $$; fi; exit "$3"'
hook, errors = TorchXHook(scheduler="local"), []
for failure in json.loads(Path(sys.argv[1]).read_text()):
    args = ["-c", PROGRAM, "replay", failure["stdout"], failure["stderr"], str(failure["exit_code"])]
    args = [arg.replace("$", "$$") for arg in args]  # In an AppDef, "$$" stands for "$".
    role = Role("worker", "", entrypoint="bash", args=args, resource=Resource(-1, failure["gpus"], -1))
    error = hook.submit(AppDef("replay", [role])).wait(timeout=180).error
    errors.append([error["message"], error["kind"]])
Path(sys.argv[2]).write_text(json.dumps(errors))
"""


class Answer(NamedTuple):
    message: str
    kind: str


class Score(NamedTuple):
    lines: int
    kinds: int
    blamed: int


def replay(failures: list[Failure], root: Path) -> list[Answer]:
    """Return the error that the version at ``root`` reports for each failure."""
    with tempfile.TemporaryDirectory() as folder:
        given, answers = Path(folder, "failures.json"), Path(folder, "answers.json")
        given.write_text(json.dumps([failure._asdict() for failure in failures]))
        run(sys.executable, "-c", REPLAY, given, answers, cwd=root)
        return [Answer(*answer) for answer in json.loads(answers.read_text())]


def replay_with_the_release(failures: list[Failure]) -> list[Answer]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        run("git", "archive", "--output", root / "release.tar", RELEASE, "airflow_torchx", cwd=ROOT)
        run("tar", "xf", "release.tar", cwd=root)
        return replay(failures, root)


def last_lines(failures: list[Failure]) -> list[Answer]:
    return [Answer(failure.stderr.strip().rpartition("\n")[2], "application") for failure in failures]


def score(failures: list[Failure], answers: list[Answer]) -> Score:
    pairs = list(zip(failures, answers, strict=True))
    return Score(
        sum(failure.line in answer.message for failure, answer in pairs),
        sum(failure.kind == answer.kind for failure, answer in pairs),
        sum(answer.kind in ("node_failure", "transient") for failure, answer in pairs if failure.kind == "application"),
    )


def compare(name: str, failures: list[Failure], answers: list[Answer]) -> list[Row]:
    ours, release, naive = (
        score(failures, each) for each in (answers, replay_with_the_release(failures), last_lines(failures))
    )
    total, bugs = len(failures), sum(failure.kind == "application" for failure in failures)

    def beside(field: str, of: int) -> str:
        counts = [f"{getattr(each, field)} ({getattr(each, field) / of:.0%})" for each in (ours, release, naive)]
        return f"{counts[0]} of {of}; the release {counts[1]}; the last line of stderr {counts[2]}"

    return [
        Row(f"{name}: the right line", beside("lines", total), "at least 90%", ours.lines >= 0.9 * total),
        Row(f"{name}: the right kind", beside("kinds", total), "at least 95%", ours.kinds >= 0.95 * total),
        Row(f"{name}: bugs taken for the cluster's fault", beside("blamed", bugs), "none", ours.blamed == 0),
    ]


def measure() -> list[Row]:
    failures = development()
    answers = replay(failures, ROOT)
    for failure, answer in zip(failures, answers, strict=True):
        if failure.line not in answer.message or failure.kind != answer.kind:
            print(f"{failure.name}: {answer.kind}, {answer.message!r}", file=sys.stderr)
    rows = compare("Development set", failures, answers)
    if HELD_OUT.exists():
        held_out = load(HELD_OUT)
        rows += compare("Held-out fifth", held_out, replay(held_out, ROOT))
    return rows
