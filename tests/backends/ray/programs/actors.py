"""Starts an actor with the GPUs that its own replica does not have, reports what that sees, and leaves it running."""

import json
import os
import socket
import subprocess

import ray


@ray.remote(num_gpus=2)
class Scout:
    def look(self):
        import slope

        seen = {name: os.environ.get(name) for name in ("PLAIN", "TOKEN", "TORCHX_CHECKPOINT_DIR")}
        tool = subprocess.check_output(["./tool.sh"], text=True).strip()
        return {"host": socket.gethostname(), "pid": os.getpid(), "slope": slope.SLOPE, "tool": tool, **seen}


scout = Scout.remote()
with open(os.environ["TORCHX_RESULT_FILE"], "w") as file:
    json.dump(ray.get(scout.look.remote()), file)
