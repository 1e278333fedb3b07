"""Score the models in a folder, as an ensemble, on the held-out points."""

import argparse
import json
from pathlib import Path

import job
import spirals

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a file from prepare.py; by default, a fixed data set")
parser.add_argument("--models", type=Path, required=True)
args = parser.parse_args()

models = [json.loads(path.read_text())["model"] for path in sorted(args.models.glob("model-*.json"))]
if not models:
    raise FileNotFoundError(f"No model in {args.models}. Is it on storage that all nodes share?")
accuracy = spirals.accuracy(models, spirals.load_data(args.data)["test"])
print(f"Accuracy {accuracy:.1%}")
job.finish({"models": len(models), "accuracy": accuracy})
