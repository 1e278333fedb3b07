"""Train without PyTorch, resuming from the last checkpoint. Each replica trains one member of an ensemble."""

import argparse
import json
import signal
import sys
import time

import job
import spirals

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a file from prepare.py; by default, a fixed data set")
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--rate", type=float, default=0.03)
parser.add_argument("--seconds", type=float, default=0, help="pause for this long in all, to leave time to watch")
parser.add_argument("--max-loss", type=float, default=float("inf"), help="fail if the loss is above this halfway")
args = parser.parse_args()

# Recovery sends this signal ahead of the time limit. Every epoch is saved, so there is nothing left to do but
# leave. That counts as an interruption, and the next job carries on.
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))

data = spirals.load_data(args.data)
checkpoint = job.CHECKPOINTS / f"model-{job.REPLICA}.json"
if checkpoint.exists():
    state = json.loads(checkpoint.read_text())
    print(f"Resuming after epoch {state['epoch']}")
else:
    state = {"epoch": 0, "model": spirals.new_model(width=24, seed=job.REPLICA)}

while state["epoch"] < args.epochs:
    loss = spirals.train_epoch(state["model"], data["train"], args.rate)
    state["epoch"] += 1
    job.save(checkpoint, state)
    if args.seconds or state["epoch"] % max(args.epochs // 10, 1) == 0:
        job.log_metrics(step=state["epoch"], loss=loss, accuracy=spirals.accuracy([state["model"]], data["test"]))
    if state["epoch"] > args.epochs // 2 and loss > args.max_loss:
        raise RuntimeError(f"the loss has diverged to {loss:.3g}; lower the learning rate")
    time.sleep(args.seconds / args.epochs)

job.finish({"rate": args.rate, "accuracy": spirals.accuracy([state["model"]], data["test"])})
