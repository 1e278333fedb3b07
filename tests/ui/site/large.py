"""Make a small job that has ended look like a very large one, by rewriting its files."""

import json
import math
from pathlib import Path

from airflow_torchx.runtime.record import JobFolder

REPLICAS = 256
POINTS = 1_000_000
LOG_BYTES = 10**9
NEEDLE = "NCCL WARN the only warning"


def enlarge(job_dir, *, sparse):
    """With `sparse`, all but the log's last megabyte is a hole, which takes neither disk nor time."""
    folder = JobFolder(job_dir)
    for path in map(Path, (folder.manifest, folder.record)):
        document = json.loads(path.read_text())
        first = document["replicas"][0]
        document["replicas"] = [{**first, "replica": n, "host": f"gpu-{n // 8:02}"} for n in range(REPLICAS)]
        path.write_text(json.dumps(document))
    block = "".join(
        f"iteration {n:>8} | loss 2.3141 | grad norm 0.8125 | 412.6 TFLOP/s per GPU\n" for n in range(14_000)
    )
    with open(folder.stream("worker/0", "combined"), "w") as log:
        log.seek(LOG_BYTES if sparse else 0)
        while log.tell() <= LOG_BYTES:
            log.write(block)
        log.write(f"{NEEDLE}\nthe last line\n")
    with open(folder.stream("worker/0", "metrics"), "w") as metrics:
        metrics.writelines(
            f'{{"step": {n}, "loss": {9 / (n + 9) ** 0.2 + math.sin(n) / 9:.4f}}}\n' for n in range(POINTS)
        )
