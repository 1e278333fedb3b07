"""The driver of the short job that runs a function on Ray's nodes, for ``backends/ray/node_calls.py``."""

from __future__ import annotations

import contextlib
import glob
import importlib
import json
import os
import sys
import time

from airflow_torchx.runtime.ray.driver_config import delete_package, fetch_package, logs_folder

#: The prefixes of this job's id, and of the line in its log that holds the result.
JOB_PREFIX, RESULT_PREFIX = "torchx-gc-", "torchx-gc-answer:"
#: Seconds for which the logs of earlier jobs of this kind are kept, so that their results can be read.
_LOG_RETENTION = 3600


def rays_own_logs(job_id: str) -> list[str]:
    logs = logs_folder()
    return [*matching(logs, f"job-driver-{job_id}.log"), *matching(logs, f"jobs/supervisor-{job_id}.log")]


def matching(folder: str, pattern: str) -> list[str]:
    """Return the paths that match, except those behind a symbolic link, which only a user can have made."""
    return [path for path in sorted(glob.glob(f"{glob.escape(folder)}/{pattern}")) if os.path.realpath(path) == path]


def main(uri: str) -> None:
    """Read ``[module, function, {node id, or "*" for all: arguments}]``, and print each live node's result."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray.init(log_to_driver=False, logging_level="ERROR")
    module, name, arguments = json.loads(fetch_package(uri))
    delete_package(uri)
    for path in rays_own_logs(f"{JOB_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(path) > _LOG_RETENTION:
                os.unlink(path)
    task, calls = ray.remote(getattr(importlib.import_module(module), name)), {}
    for node in (node["NodeID"] for node in ray.nodes() if node["Alive"]):
        if given := arguments.get(node, arguments.get("*")):
            strategy = NodeAffinitySchedulingStrategy(node, soft=False)
            calls[node] = task.options(num_cpus=0, scheduling_strategy=strategy).remote(*given)
    print(f"\n{RESULT_PREFIX}{json.dumps(dict(zip(calls, ray.get(list(calls.values())))))}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
