"""A trainer that sleeps through its steps: recovery_trainer.py MARKS STEPS. It asks for each fault once, in MARKS."""

import os
import signal
import sys
import time
from pathlib import Path

STEP_SECONDS, SAVE_EVERY = 0.1, 50

marks, steps = Path(sys.argv[1]), int(sys.argv[2])
faults = {steps // 4: "preemption", steps // 2: "crash", 3 * steps // 4: "hang"}
checkpoint = Path(os.environ["TORCHX_CHECKPOINT_DIR"], "step")
is_first = os.environ["TORCHX_REPLICA_ID"] == "0"
met = {fault for fault in faults.values() if (marks / fault).exists()}
signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))


def save(step):
    if is_first:
        checkpoint.with_suffix(".new").write_text(str(step))
        checkpoint.with_suffix(".new").rename(checkpoint)


for step in range(int(checkpoint.read_text()) if checkpoint.exists() else 0, steps):
    if signals:
        save(step)
        sys.exit(0)
    if step % SAVE_EVERY == 0:
        save(step)
    fault = faults.get(step)
    if fault and fault not in met:
        if not is_first:
            (marks / fault).write_text(os.environ["SLURMD_NODENAME"])
        if fault == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pause()
    if step % 10 == 0:
        print(f"step {step}", flush=True)
    time.sleep(STEP_SECONDS)

Path(os.environ["TORCHX_RESULT_FILE"]).write_text(str(steps))
