"""The ``report`` command."""

import sys
from argparse import Namespace
from typing import Any

from airflow_torchx.cli.output import one_line, print_json, print_table
from airflow_torchx.report import Report, as_csv, build_report, parse_since
from airflow_torchx.report.spreadsheet import counts_as_text


def report(args: Namespace) -> None:
    found = build_report(parse_since(args.since), args.dag_id)
    if found["unreadable"]:
        print(f"Warning: {found['unreadable']} task states cannot be read here, and are left out", file=sys.stderr)
    if args.output == "json":
        print_json(found)
    elif args.output == "csv":
        sys.stdout.write(as_csv(found))
    elif found["tasks"]:
        _print_summary(found)
    else:
        print(f"No jobs since {found['since']}.")


def _print_summary(found: Report) -> None:
    total = found["total"]
    print_table([_as_row(row) for row in (*found["tasks"], {"dag_id": "Total", "task_id": "", **total})])
    if total["failures_by_host"]:
        print(f"\nFailures by host: {one_line(counts_as_text(total['failures_by_host']))}")
    if total["unmeasured_jobs"]:
        print(f"\n{total['unmeasured_jobs']} of {total['jobs']} jobs have not ended, or were not measured.")


def _as_row(row: dict[str, Any]) -> dict[str, object]:
    def shown(key: str, style: str) -> str | None:
        return None if row[key] is None else format(row[key], style)

    return {
        "dag": row["dag_id"],
        "task": row["task_id"],
        "runs": row["runs"],
        "cpu hours": shown("cpu_hours", ",.2f"),
        "gpu hours": shown("gpu_hours", ",.2f"),
        "gpu use": shown("gpu_utilization", ".0%"),
        "cost": shown("cost", ",.2f"),
        "queued": shown("queued_share", ".0%"),
        "lost": shown("lost_share", ".0%"),
        "failures": counts_as_text(row["failures_by_kind"]) or None,
    }
