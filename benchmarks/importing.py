"""What importing the operator adds to a DAG file that has imported Airflow, in a fresh Python. The median of 9."""

from __future__ import annotations

import json
import subprocess
import sys
from statistics import median

from benchmarks.table import Row

PROBE = """
import json, sys, time
start = time.perf_counter()
from airflow.sdk import DAG, BaseOperator, task
middle = time.perf_counter()
from airflow_torchx.operators import TorchXOperator
end = time.perf_counter()
print(json.dumps([middle - start, end - middle, sorted({"torch", "ray", "asyncssh", "paramiko"} & set(sys.modules))]))
"""


def probe() -> tuple[float, float, list[str]]:
    """Return the seconds for Airflow, those for the operator, and the heavy libraries that got loaded."""
    return tuple(json.loads(subprocess.check_output([sys.executable, "-c", PROBE]).splitlines()[-1]))


def measure() -> list[Row]:
    runs = [probe() for _ in range(9)]
    airflow, ours = (median(run[column] for run in runs) for column in (0, 1))
    heavy = runs[0][2]
    result = f"{ours / airflow:.1%} ({ours * 1000:.0f} ms, {airflow * 1000:.0f} ms); loads {', '.join(heavy) or 'none'}"
    target = "at most 15%; no torch, ray or SSH library"
    return [Row("Importing the operator, against Airflow", result, target, ours <= 0.15 * airflow and not heavy)]
