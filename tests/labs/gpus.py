"""A stand-in for ``nvidia-smi``, as the labs have no GPU. Run as a program, this file is that command."""

import argparse
import json
import os
import shlex
import sys
import time
from pathlib import Path

_UNITS = {"utilization.gpu": "%", "memory.used": "MiB", "memory.total": "MiB"}
_EVERY_HOST = "*"


class FakeGpus:
    """Idle, healthy GPUs for whatever has ``bin`` on its PATH. ``host`` limits a change to one host."""

    def __init__(self, folder: Path, count: int = 8) -> None:
        self.bin, self._folder = folder / "bin", folder
        self._state = {"count": count, "fields": {}, "faults": {}}
        self.bin.mkdir(parents=True)
        self._save()
        command = self.bin / "nvidia-smi"
        command.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, str(folder)])} "$@"\n')
        command.chmod(0o755)

    def set(self, index: int, fields: dict, host: str = _EVERY_HOST) -> None:
        """Give a GPU's fields, named as in ``--query-gpu``, these values."""
        self._state["fields"].setdefault(f"{host}/{index}", {}).update(fields)
        self._save()

    def set_all(self, fields: dict, host: str = _EVERY_HOST) -> None:
        for index in range(self._state["count"]):
            self.set(index, fields, host)

    def hang(self, host: str = _EVERY_HOST) -> None:
        self._state["faults"][host] = {"hang": True}
        self._save()

    def fail(self, message: str, code: int = 15, host: str = _EVERY_HOST) -> None:
        self._state["faults"][host] = {"message": message, "code": code}
        self._save()

    def repair(self) -> None:
        self._state["faults"].clear()
        self._save()

    def calls(self) -> list[str]:
        """The arguments of each call so far."""
        log = self._folder / "calls"
        return log.read_text().splitlines() if log.exists() else []

    def _save(self) -> None:
        (self._folder / "state.tmp").write_text(json.dumps(self._state))
        (self._folder / "state.tmp").replace(self._folder / "state.json")


def _gpus(folder: Path) -> list[dict]:
    """Return this host's GPUs, unless it has a fault."""
    host = os.environ.get("TORCHX_HOST_NAME") or os.environ.get("SLURMD_NODENAME")
    while True:
        state = json.loads((folder / "state.json").read_text())
        fault = state["faults"].get(host) or state["faults"].get(_EVERY_HOST)
        if not fault:
            break
        if "code" in fault:
            print(fault["message"])  # The real one, too, reports its faults on stdout.
            sys.exit(fault["code"])
        time.sleep(0.2)
    return [
        {
            "index": index,
            "uuid": f"GPU-{index:08x}-0000-0000-0000-000000000000",
            "name": "NVIDIA H100 80GB HBM3",
            "utilization.gpu": 0,
            "memory.used": 0,
            "memory.total": 81559,
            **state["fields"].get(f"{_EVERY_HOST}/{index}", {}),
            **state["fields"].get(f"{host}/{index}", {}),
        }
        for index in range(state["count"])
    ]


def _print(gpus: list[dict], options: argparse.Namespace) -> None:
    if options.id:
        gpus = [gpu for gpu in gpus if {str(gpu["index"]), gpu["uuid"]} & set(options.id.split(","))]
    if not gpus:
        print("No devices were found")
        sys.exit(6)
    if not options.query_gpu:
        print(*(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})" for gpu in gpus), sep="\n")
        return
    names, units = options.query_gpu.split(","), {} if "nounits" in options.format else _UNITS
    if "noheader" not in options.format:
        print(", ".join(f"{name} [{_UNITS[name]}]" if name in _UNITS else name for name in names))
    for gpu in gpus:
        print(", ".join(f"{gpu.get(name, '[N/A]')} {units.get(name, '')}".strip() for name in names))


def _main(folder: Path, arguments: list[str]) -> None:
    with (folder / "calls").open("a") as log:
        log.write(shlex.join(arguments) + "\n")
    parser = argparse.ArgumentParser("nvidia-smi")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="")
    parser.add_argument("--loop-ms", type=int)
    options = parser.parse_args(arguments)
    while True:
        _print(_gpus(folder), options)
        sys.stdout.flush()
        if not options.loop_ms:
            return
        time.sleep(options.loop_ms / 1000)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2:])
