"""Run the benchmarks that are named, or all of them, and print their table: ``python -m benchmarks [NAME...]``."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path

from benchmarks.table import render
from tests.labs import search_path, state_dir


def names() -> list[str]:
    return sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef measure(" in path.read_text())


def main(wanted: list[str]) -> None:
    unknown = set(wanted) - set(names())
    if unknown:
        sys.exit(f"No benchmark is called {', '.join(sorted(unknown))}; choose among {', '.join(names())}")
    rows = []
    with state_dir("home") as home:
        os.environ.update(HOME=str(home), AIRFLOW_HOME=str(home / "airflow"), PATH=search_path(), OMP_NUM_THREADS="1")
        for name in wanted or names():
            print(f"Measuring {name}", file=sys.stderr, flush=True)
            measured = importlib.import_module(f"benchmarks.{name}").measure()
            print(render(measured), end="\n\n", file=sys.stderr, flush=True)
            rows += measured
    print(render(rows))


if __name__ == "__main__":
    main(sys.argv[1:])
