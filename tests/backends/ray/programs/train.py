"""A Ray Train script as its documentation teaches it. It knows nothing of TorchX but where to leave its result."""

import json
import os
import sys

import ray.train
import ray.train.torch
import torch
from ray.train.torch import TorchTrainer


def train():
    import slope  # In the workspace, and imported on the worker only.

    model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    for _ in range(30):
        optimizer.zero_grad()
        ((model(torch.ones(1)) - slope.SLOPE) ** 2).sum().backward()
        optimizer.step()
    context = ray.train.get_context()
    weight = round(next(model.parameters()).item(), 2)
    print(f"rank {context.get_world_rank()} of {context.get_world_size()} learned {weight}")


scaling = ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
TorchTrainer(train, scaling_config=scaling, run_config=ray.train.RunConfig(storage_path=sys.argv[1])).fit()
with open(os.environ["TORCHX_RESULT_FILE"], "w") as file:
    json.dump("trained", file)
