"""Keeps Ray's processes from looking outside the allocation. Switching its usage statistics off is not enough."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


def prepare() -> None:
    sys.meta_path.insert(0, _AddressPinner())
    # Unless its home has a ray_bootstrap_config.yaml, the dashboard asks three clouds' metadata services where it is.
    if sys.argv[0].endswith("/dashboard.py"):
        os.environ["HOME"] = os.environ["TORCHX_RAY_FOLDER"]
    elif sys.argv[0].endswith("/dashboard/agent.py"):
        _write_port_file(dict(argument.partition("=")[::2] for argument in sys.argv))


def _write_port_file(options: dict[str, str]) -> None:
    """Write the agent's port file early. The raylet waits only 15 seconds for it, and imports can take longer."""
    with contextlib.suppress(KeyError, OSError):
        path = f"{options['--session-dir']}/dashboard_agent_listen_port_{options['--node-id']}"
        with open(f"{path}.draft", "w") as file:
            file.write(options["--listen-port"])
        os.rename(f"{path}.draft", path)


class _AddressPinner:
    """Makes Ray use our address. It would take the one that reaches a public name server, which peers may not reach."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "ray._private.services" else None
        if spec and spec.origin:
            spec.loader = _Pinned(name, spec.origin)
        return spec


class _Pinned(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["node_ip_address_from_perspective"] = lambda address=None: os.environ["TORCHX_RAY_ADDRESS"]
