"""Writes the report as CSV, in which a spreadsheet takes no name for a formula, a number or a date."""

import csv
import io
import re
from collections.abc import Mapping

from airflow_torchx.report.build import Report

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NOT_TEXT = re.compile(rf"[\s=+\-@']|[\d.][\d.e-]*$|(true|false)$|({_MONTHS})[a-z]*-?\d+$", re.IGNORECASE)


def as_csv(report: Report) -> str:
    """Return a header, and a row for each task. What was not measured is empty."""
    text = io.StringIO()
    writer = csv.DictWriter(text, ["dag_id", "task_id", *report["total"]])
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in report["tasks"])
    return text.getvalue()


def counts_as_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items())


def _cell(value: object) -> object:
    if isinstance(value, Mapping):
        value = counts_as_text(value)
    return f"'{value}" if isinstance(value, str) and _NOT_TEXT.match(value) else value
