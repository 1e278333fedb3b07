"""Gives a supervisor its share of the host's GPUs. LSF names a host's GPUs only on that host."""

from __future__ import annotations

import os


def main(arguments: list[str]) -> int:
    """Run a command. Arguments: HOST SHARE COMMAND..., where SHARE is ``all`` or a slice, such as ``2:4``."""
    host, share, *command = arguments
    os.environ["TORCHX_HOST_NAME"] = host
    # Otherwise torchrun catches LSF's SIGINT, and ends its ranks with that ahead of our SIGTERM.
    os.environ.setdefault("PET_SIGNALS_TO_HANDLE", "SIGTERM,SIGHUP,SIGQUIT")
    if share != "all" and "CUDA_VISIBLE_DEVICES" in os.environ:
        first, end = map(int, share.split(":"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[first:end])
    os.execv(command[0], command)
