"""DDP training that is the same wherever it resumes. Given a folder, it waits there for its faults."""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

signals = []
signal.signal(signal.SIGUSR1, lambda number, _: signals.append(number))
print("starting")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

STEPS = 50
FAULTS = {13: "preemption", 23: "crash", 33: "hang", 43: "time limit"}
CHECKPOINT = Path(os.environ["TORCHX_CHECKPOINT_DIR"], "state.pt")

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
first = 0
if CHECKPOINT.exists():
    first, weights, momenta = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
    optimizer.load_state_dict(momenta)
shared = torch.nn.parallel.DistributedDataParallel(model)
print(f"resuming at step {first}")


def save(step):
    if rank == 0:
        torch.save((step, model.state_dict(), optimizer.state_dict()), CHECKPOINT.with_suffix(".new"))
        CHECKPOINT.with_suffix(".new").rename(CHECKPOINT)


def meet(fault, step):
    """Stay at this step until the job is ended. The test learns the job and rank 1's host from the mark."""
    mark = Path(sys.argv[1], fault)
    is_new = not mark.exists()
    dist.barrier()
    if not is_new:
        return
    if rank == 1:
        mark.write_text(os.environ["SLURMD_NODENAME"])
    while fault == "hang":
        CHECKPOINT.parent.with_name(f"{os.environ['SLURM_JOB_ID']}.hangs").touch()
        time.sleep(1)
    while not signals:
        print(f"waiting for the {fault}")
        time.sleep(0.5)
    save(step)
    dist.barrier()
    sys.exit(0)


for step in range(first, STEPS):
    if step == 25 and os.environ.get("BAD_GPU_HOST") == os.environ["SLURMD_NODENAME"]:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if step in FAULTS and len(sys.argv) > 1:
        meet(FAULTS[step], step)
    batch = torch.randn(32, 8, generator=torch.Generator().manual_seed(step * 10 + rank))
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(shared(batch), batch.sum(1, keepdim=True).sin()).backward()
    optimizer.step()
    if step % 10 == 9:
        save(step + 1)

weights = json.dumps([tensor.tolist() for tensor in model.parameters()])
Path(os.environ["TORCHX_RESULT_FILE"]).write_text(json.dumps(hashlib.sha256(weights.encode()).hexdigest()))
dist.barrier()
os._exit(0)  # gloo can abort while the interpreter shuts down.
