"""Finding what a command names, on the node. Run with the arguments ``-- COMMAND...``, it becomes the command."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import sys
from collections.abc import Mapping
from typing import NoReturn

FILES = os.path.dirname(os.path.abspath(__file__))


def split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Part a starter's own arguments from the command, which follows ``--``."""
    at = arguments.index("--")
    return arguments[:at], arguments[at + 1 :]


def for_python(command: list[str]) -> list[str] | None:
    """Return Python's arguments if the command names a script or a module, or None if it names a program."""
    name, *arguments = command
    if name == "python3" and os.path.dirname("".join(arguments[:1])) == FILES:
        return arguments  # One of ours, which belongs in its starter's Python.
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
    """Return the command as the system runs it."""
    arguments = for_python(command)
    return [sys.executable, *arguments] if arguments else [program(command[0]), *command[1:]]


def program(name: str, package: str = "it") -> str:
    found = shutil.which(name) or shutil.which(os.path.join(os.curdir, name))
    if not found and os.path.isfile(name):
        fail(f"{name!r} is not executable; chmod +x it, or make its interpreter the entrypoint", 126)
    return found or fail(f'{name!r} was not found on PATH; install {package}, or load it in cfg["setup"]')


def with_sitecustomize(env: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which every Python starts with our ``sitecustomize``."""
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, [FILES, env.get("PYTHONPATH")]))}


def address_towards(host: str) -> str:
    """Return this host's address on the way to another. Its name may mean nothing to its peers."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It sends nothing.
        return str(probe.getsockname()[0])


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def endpoint(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def become(command: list[str], env: Mapping[str, str] = os.environ) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, env)


def fail(message: str, exit_code: int = 127) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(exit_code)


if __name__ == "__main__":
    become(runnable(split(sys.argv)[1]))
