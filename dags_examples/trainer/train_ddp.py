"""Train one model with PyTorch's DistributedDataParallel, each rank on its share of the data. Run under torchrun."""

import argparse
import socket

import job
import spirals
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a file from prepare.py; by default, a fixed data set")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
share = torch.tensor(spirals.load_data(args.data)["train"]).chunk(world_size)[rank]
print(f"Rank {rank} of {world_size} has {len(share)} points", flush=True)

torch.manual_seed(0)
hidden, output = nn.Linear(2, 32), nn.Linear(32, 1, bias=False)
model = nn.parallel.DistributedDataParallel(nn.Sequential(hidden, nn.Tanh(), output))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

for step in range(1, args.steps + 1):
    optimizer.zero_grad()
    loss = nn.functional.binary_cross_entropy_with_logits(model(share[:, :2]), share[:, 2:])
    loss.backward()
    optimizer.step()
    if step % 30 == 0:
        job.log_metrics(step=step, loss=loss.item())

hosts = [None] * world_size
dist.all_gather_object(hosts, socket.gethostname())
if rank == 0:
    units = torch.cat([hidden.weight, hidden.bias[:, None], output.weight.T], dim=1)
    job.save(job.CHECKPOINTS / "model-0.json", {"model": units.tolist()})
    job.finish({"loss": loss.item(), "hosts": hosts})
dist.destroy_process_group()
