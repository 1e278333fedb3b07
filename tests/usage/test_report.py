"""`airflow torchx report`, on a database that holds task states."""

import csv
import json
import shutil
from datetime import datetime, timezone

import pytest

from airflow_torchx.report import build_report, parse_since
from tests.labs import ROOT
from tests.labs.dagtest import migrated_database
from tests.usage.stored import attempt, state, store


@pytest.fixture
def database(use_database, tmp_path):
    return use_database(shutil.copy(migrated_database(), tmp_path))


@pytest.fixture
def week(database):
    store(
        database,
        {
            ("llm", "train", 1): state(attempt("a", "preempted"), attempt("b", "node_failure", "n2"), attempt("c")),
            ("llm", "train", 2): state(attempt("d", "application", "n2", days_ago=9), attempt("e", days_ago=2)),
            ("eval", "score", 1): state(attempt("f")),
        },
    )


def test_jobs_are_added_up_by_task_and_by_day(week, report):
    found = json.loads(report("-o", "json").out)
    assert found["tasks"][0] == {
        "dag_id": "llm",
        "task_id": "train",
        "runs": 2,
        "jobs": 4,
        "unmeasured_jobs": 0,
        "cpu_hours": 16,
        "gpu_hours": 8,
        "lost_gpu_hours": 1,
        "gpu_utilization": 0.8,
        "cost": 20,
        "queued_seconds": 4800,
        "run_seconds": 14400,
        "lost_seconds": 1800,
        "queued_share": 0.25,
        "lost_share": 0.0938,
        "failures": 2,
        "failures_by_kind": {"node_failure": 1, "preempted": 1},
        "failures_by_host": {"n2": 1},
    }
    assert (found["total"]["runs"], found["total"]["cost"]) == (3, 25)
    assert (found["days"][0]["gpu_hours"], sum(day["gpu_hours"] for day in found["days"])) == (2, 10)
    assert json.loads(report("-o", "json", "--since", "10d").out)["total"]["failures_by_host"] == {"n2": 2}


def test_the_table(week, report):
    assert [" ".join(line.split()) for line in report().out.splitlines()] == [
        "DAG TASK RUNS CPU HOURS GPU HOURS GPU USE COST QUEUED LOST FAILURES",
        "llm train 2 16.00 8.00 80% 20.00 25% 9% node_failure (1), preempted (1)",
        "eval score 1 4.00 2.00 80% 5.00 25% 0% -",
        "Total 3 20.00 10.00 80% 25.00 25% 8% node_failure (1), preempted (1)",
        "",
        "Failures by host: n2 (1)",
    ]
    assert report("--dag-id", "other").out.startswith("No jobs since")


@pytest.mark.parametrize(("dag_ids", "jobs"), [(None, 5), (["eval"], 1), ([], 0)])
def test_other_dags_leave_no_trace(week, dag_ids, jobs):
    found = build_report(parse_since("7d"), dag_ids)
    assert found["total"]["jobs"] == sum(day["jobs"] for day in found["days"]) == jobs
    assert ("n2" in json.dumps(found)) == (dag_ids is None)


def test_a_job_counts_once_for_its_submitter_whoever_saw_it_end(database):
    store(
        database,
        {
            ("d", "a_sensor", 1): state(attempt("detached"), is_sensor=True),
            ("d", "detached", 1): state(handle="slurm://airflow/detached"),
            ("d", "b_sensor", 1): state(attempt("watched"), is_sensor=True),
            ("d", "watched", 1): state(attempt("watched"), cleared=[attempt("before the clear")]),
        },
    )
    tasks = build_report(parse_since("1d"))["tasks"]
    assert [(row["task_id"], row["gpu_hours"]) for row in tasks] == [("watched", 4), ("detached", 2)]


def test_a_task_of_the_first_release_is_listed_with_its_usage_blank(database, report):
    released = json.loads((ROOT / "tests/upgrade/released/ledger.json").read_text())
    failed = {"handle": "h", "scheduler_id": "1", "state": "FAILED", "kind": "lost", "message": "", "host": "n1"}
    store(database, {("old", "train", 1): {**released, "attempts": [failed]}})
    (row,) = csv.DictReader(report("-o", "csv").out.splitlines())
    assert {name: cell for name, cell in row.items() if cell} == {
        "dag_id": "old",
        "task_id": "train",
        "runs": "1",
        "jobs": "2",
        "unmeasured_jobs": "2",
        "failures": "1",
        "failures_by_kind": "lost (1)",
        "failures_by_host": "n1 (1)",
    }
    assert "2 of 2 jobs have not ended, or were not measured" in report().out


def test_a_state_that_cannot_be_read_is_counted_and_hides_no_other(database, report):
    junk = ["text", {"version": 2}, {"attempts": [{"handle": 1}]}]
    store(database, {("d", "good", 1): state(attempt("a")), **{("d", "bad", n): bad for n, bad in enumerate(junk)}})
    out, err = report("-o", "json")
    assert (json.loads(out)["total"]["jobs"], "3 task states cannot be read" in err) == (1, True)


def test_a_name_stays_text_in_csv(database, report):
    quoted, plain = ["-1-2", "007", "1e5", "2026-01-31", "TRUE", "sept2", "=A1", "@x"], ["7b_model", "träin", 'a,"b']
    store(database, {("d", name, 1): state(attempt(name, "lost", "=cmd|x")) for name in quoted + plain})
    rows = list(csv.DictReader(report("-o", "csv").out.splitlines()))
    assert {row["task_id"] for row in rows} == {*plain, *(f"'{name}" for name in quoted)}
    assert {row["failures_by_host"] for row in rows} == {"'=cmd|x (1)"}


def test_since_takes_a_date_or_a_time():
    assert parse_since("2026-01-31") == datetime(2026, 1, 31, tzinfo=timezone.utc)
    assert parse_since("2026-01-31T09:00+02:00") == datetime(2026, 1, 31, 7, tzinfo=timezone.utc)


@pytest.mark.parametrize("since", ["7", "6m", "-1d", "soon", "", "2026-13-45", "99999999999d"])
def test_a_bad_period_is_refused(report, since):
    with pytest.raises(SystemExit, match=r"Error: --since=.*; write, say, "):
        report(f"--since={since}")


def test_a_database_without_airflows_tables_is_an_error(use_database, tmp_path, report):
    use_database(tmp_path / "empty.db")
    with pytest.raises(SystemExit, match="Airflow's database cannot be read"):
        report()
