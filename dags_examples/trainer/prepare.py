"""Make a data set. The result is its path."""

import argparse

import job
import spirals

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", default="0")
args = parser.parse_args()

data = spirals.make_data(args.seed)
path = job.CHECKPOINTS / "spirals.json"
job.save(path, data)
print(f"Wrote {len(data['train'])} training and {len(data['test'])} test points")
job.finish(str(path))
