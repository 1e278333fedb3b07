"""All-reduce for as long as there are two ranks."""

import os
import time
from pathlib import Path

import torch.distributed as dist

dist.init_process_group("gloo")
print(f"world of {dist.get_world_size()}", flush=True)
while dist.get_world_size() > 1:
    dist.barrier()
    time.sleep(0.2)
Path(os.environ["TORCHX_RESULT_FILE"]).write_text("1")
