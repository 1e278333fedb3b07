"""A job talks to Airflow through environment variables and files. It imports nothing from the provider."""

import json
import os
from pathlib import Path

REPLICA = int(os.environ.get("TORCHX_REPLICA_ID", "0"))
CHECKPOINTS = Path(os.environ.get("TORCHX_CHECKPOINT_DIR", "."))


def save(path, value):
    """Write JSON in one step, so that a job killed in mid-write leaves the last good file."""
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def log_metrics(**metrics):
    """Print a line for the task log, and add a point to the plots in the task's TorchX tab."""
    print(*(f"{name}={value:.4g}" for name, value in metrics.items()), flush=True)
    with open(os.environ.get("TORCHX_METRICS_FILE", os.devnull), "a") as file:
        print(json.dumps(metrics), file=file)


def finish(result):
    """Hand a value to Airflow: it becomes the task's `result` XCom."""
    Path(os.environ.get("TORCHX_RESULT_FILE", os.devnull)).write_text(json.dumps(result))
