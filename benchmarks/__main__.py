"""Run all benchmarks or those named, and print their methods and tables: ``python -m benchmarks [NAME...]``."""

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
    with state_dir("home") as home:
        os.environ.update(HOME=str(home), AIRFLOW_HOME=str(home / "airflow"), PATH=search_path(), OMP_NUM_THREADS="1")
        for name in wanted or names():
            print(f"Measuring {name}", file=sys.stderr, flush=True)
            benchmark = importlib.import_module(f"benchmarks.{name}")
            print(
                f"## {name}", benchmark.__doc__.strip(), render(benchmark.measure()), sep="\n\n", end="\n\n", flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1:])
