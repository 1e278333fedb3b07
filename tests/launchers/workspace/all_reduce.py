"""Sum the ranks over gloo, and report what each of them saw."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)

if os.environ.get("FAILING_RANK") == os.environ["RANK"]:
    raise ValueError("bad batch")
if "MEET_IN" in os.environ:  # Wait for another job, to show that the two run at once.
    Path(os.environ["MEET_IN"], os.environ["MASTER_PORT"]).touch()
    while len(os.listdir(os.environ["MEET_IN"])) < 2:
        time.sleep(0.2)

hosts = [None] * dist.get_world_size()
dist.all_gather_object(hosts, socket.gethostname())
if dist.get_rank() == 0:
    result = {"total": total.item(), "hosts": hosts, "args": sys.argv[1:], "port": int(os.environ["MASTER_PORT"])}
    Path(os.environ["TORCHX_RESULT_FILE"]).write_text(json.dumps(result))
dist.destroy_process_group()
