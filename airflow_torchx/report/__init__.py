"""What the tasks' jobs used over a period, for ``airflow torchx report`` and its page. It asks no cluster."""

from airflow_torchx.report.build import Report, build_report, parse_since
from airflow_torchx.report.spreadsheet import as_csv

__all__ = ["Report", "as_csv", "build_report", "parse_since"]
