"""One trial of a sweep. At a rate above 1 its loss becomes NaN at step 11, and above 10 it fails."""

import argparse
import json
import math
import os
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--wait-for", type=Path, help="at the rate 0.2, do not end before this file exists")
args = parser.parse_args()

print(f"rate \x1b[1;32m{args.rate}\x1b[0m is set", flush=True)
if args.rate > 10:
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
with open(os.environ["TORCHX_METRICS_FILE"], "a") as metrics:
    for step in range(1, args.steps + 1):
        loss = math.nan if args.rate > 1 and step > 10 else math.exp(-args.rate * step)
        print(json.dumps({"step": step, "loss": loss, "tokens": 100 * step}), file=metrics)
while args.wait_for and args.rate == 0.2 and not args.wait_for.expanduser().exists():
    time.sleep(0.2)
Path(os.environ["TORCHX_RESULT_FILE"]).write_text(json.dumps({"score": round(1 / (1 + abs(args.rate - 0.1)), 3)}))
