"""Executes torchrun or ft_launcher, adding the options that only the node knows.

Arguments: REPLICA HOST_VARIABLE PORT LAUNCHER [OPTION...] -- COMMAND...
"""

from __future__ import annotations

import glob
import importlib.util
import os
import shutil
import sys

from torchx_commands import (
    address_towards,
    endpoint,
    execute,
    find_program,
    is_loopback,
    python_arguments,
    split_arguments,
    with_sitecustomize,
)

_PACKAGES = {"torchrun": "torch", "ft_launcher": "nvidia-resiliency-ext"}
# These count replicas. Lightning, Accelerate and many scripts would take them for ranks.
_NOT_RANKS = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_PROCID", "SLURM_LOCALID", "JSM_NAMESPACE_", "PMI_", "OMPI_COMM_")
_ACCELERATORS = ("nvidia*", "kfd", "dxg", "dri/render*", "accel*", "vfio/[0-9]*", "neuron*", "davinci*", "cambricon*")


def main() -> None:
    (replica, host_variable, port, name, *options), command = split_arguments(sys.argv[1:])
    launcher = _launcher(name, beside=os.path.dirname(command[0]))
    host = os.environ.get(host_variable) or "localhost"
    number = int(port) or int(os.environ.get("TORCHX_RANK0_PORT", 29500))
    options.append(f"--rdzv_endpoint={endpoint(host, number)}")
    if "--rdzv_backend=c10d" in options:
        # Left to itself, it compares host names, which fails on hosts with several addresses.
        options.append(f"--rdzv_conf=is_host={int(replica == '0')},read_timeout=600")
        address = address_towards(host)
        os.environ.setdefault("PET_LOCAL_ADDR", host if is_loopback(address) else address)

    ranks = python_arguments(command)
    if not ranks:
        options, ranks = [*options, "--no_python"], [find_program(command[0]), *command[1:]]
    elif ranks[0] == "-m":
        options.append(ranks.pop(0))
    # The launcher fills its own ${macros} into the ranks' arguments, and reads $$ as $.
    ranks = [word.replace("$", "$$") for word in ranks]

    env = {key: value for key, value in os.environ.items() if not key.startswith(_NOT_RANKS)}
    if sys.platform == "linux" and not any(glob.glob(f"/dev/{device}") for device in _ACCELERATORS):
        env.setdefault("ACCELERATE_USE_CPU", "true")  # As its own launcher does. Otherwise each rank trains alone.
    # Without the --, it takes a script's --n for an abbreviation of its own options.
    execute([*launcher, *options, "--", *ranks], with_sitecustomize(env))


def _launcher(name: str, beside: str) -> list[str]:
    """Return the launcher's command. One in the entrypoint's own folder is preferred."""
    neighbour = shutil.which(name, path=beside) if os.path.isabs(beside) else None
    if name == "torchrun" and not (neighbour or shutil.which(name)) and importlib.util.find_spec("torch"):
        return [sys.executable, "-m", "torch.distributed.run"]
    return [neighbour or find_program(name, _PACKAGES[name])]


if __name__ == "__main__":
    main()
