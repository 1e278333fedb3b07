"""Fit a line to noisy points by gradient descent, slowly and for ever."""

import itertools
import json
import os
import random
import sys
import time

REPLICA = int(os.environ["TORCHX_REPLICA_ID"])
MARKUP = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"


def load_batch(step):
    if "--crash" in sys.argv and REPLICA == 1 and step == 3:
        print(MARKUP, flush=True)
        raise ValueError(f"bad batch {MARKUP}")
    return [(x, 3 * x + random.gauss(0, 0.5)) for x in (random.gauss(0, 1) for _ in range(64))]


random.seed(REPLICA)
weight = 0.0
for step in itertools.count(1):
    batch = load_batch(step)
    loss = sum((weight * x - y) ** 2 for x, y in batch) / len(batch)
    gradient = sum(2 * x * (weight * x - y) for x, y in batch) / len(batch)
    weight -= 0.01 * gradient
    print(f"replica {REPLICA} step {step} loss {loss:.4f}", flush=True)
    with open(os.environ["TORCHX_METRICS_FILE"], "a") as metrics:
        print(json.dumps({"step": step, "loss": loss, "weight": weight}), file=metrics)
        if "--crash" in sys.argv and step == 1:
            print("{broken", json.dumps({MARKUP: 1}), sep="\n", file=metrics)
    time.sleep(0.25)
