"""Helpers for the launchers' programs on the node. Run with ``-- COMMAND...``, it executes the command."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import sys
from collections.abc import Mapping
from typing import NoReturn

FILES = os.path.dirname(os.path.abspath(__file__))


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the arguments before ``--``, and the command after it."""
    at = arguments.index("--")
    return arguments[:at], arguments[at + 1 :]


def python_arguments(command: list[str]) -> list[str] | None:
    """Return Python's arguments if the command names a script or a module, or None if it names a program."""
    name, *arguments = command
    if name == "python3" and os.path.dirname("".join(arguments[:1])) == FILES:
        return arguments  # One of our programs, which should run in this same Python.
    if name == "-m":
        return command
    if name.startswith("-m "):
        return ["-m", name[3:].strip(), *arguments]
    if name.endswith(".py"):
        script = name if os.path.exists(name) else shutil.which(name)
        return [script or fail(f"{name!r} was not found in {os.getcwd()}; send it with workspace"), *arguments]
    if shutil.which(name) or os.path.isfile(name) or name.endswith(".sh"):
        return None
    return ["-m", *command] if all(part.isidentifier() for part in name.split(".")) else None


def runnable(command: list[str]) -> list[str]:
    """Return the command with its interpreter or its full path first."""
    arguments = python_arguments(command)
    return [sys.executable, *arguments] if arguments else [find_program(command[0]), *command[1:]]


def find_program(name: str, package: str = "it") -> str:
    """Return the path of a program on PATH or in the current folder, or exit as a shell would."""
    found = shutil.which(name) or shutil.which(os.path.join(os.curdir, name))
    if not found and os.path.isfile(name):
        fail(f"{name!r} is not executable; chmod +x it, or make its interpreter the entrypoint", 126)
    return found or fail(f'{name!r} was not found on PATH; install {package}, or load it in cfg["setup"]')


def with_sitecustomize(env: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which every Python starts with our ``sitecustomize``."""
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, [FILES, env.get("PYTHONPATH")]))}


def address_towards(host: str) -> str:
    """Return the local address that reaches a host. Peers may be unable to resolve this host's name."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It sends nothing.
        return str(probe.getsockname()[0])


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def endpoint(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def execute(command: list[str], env: Mapping[str, str] = os.environ) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, env)


def fail(message: str, exit_code: int = 127) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(exit_code)


if __name__ == "__main__":
    execute(runnable(split_arguments(sys.argv)[1]))
