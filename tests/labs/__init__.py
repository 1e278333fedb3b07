"""Real, disposable systems for tests and benchmarks, and what they have in common."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

LABS = Path(__file__).parent
ROOT = LABS.parents[1]
#: Where `make labs` puts the programs that Debian lacks.
PREFIX = Path("/opt/airflow-torchx-labs")

T = TypeVar("T")


def wait_until(condition: Callable[[], T], what: str = "", *, timeout: float = 120, interval: float = 0.2) -> T:
    """Return the first true value of `condition()`, or raise TimeoutError."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {what or condition}; last saw {value!r}")
        time.sleep(interval)
    return value


def free_port() -> int:
    """A loopback port on which nothing listens."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def run(*command: object, env: Mapping[str, str] | None = None, cwd: Path | None = None, check: bool = True) -> str:
    """Run a command with `env` added to ours and return its stdout. A failure quotes what it printed."""
    done = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if check and done.returncode:
        raise RuntimeError(f"{done.args} exited {done.returncode}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def search_path(*first: Path) -> str:
    """PATH with `first`, then this Python's programs, at its front."""
    return os.pathsep.join([*map(str, first), str(Path(sys.executable).parent), os.environ["PATH"]])


@contextmanager
def state_dir(name: str, script: Path | None = None) -> Iterator[Path]:
    """A folder short enough to hold sockets. On leaving, run `script down FOLDER` and remove the folder.

    A janitor process does both when its stdin closes, so a lab is torn down even if we are killed.
    Set KEEP_LABS=1 to keep the folder for its logs.
    """
    folder = Path(tempfile.mkdtemp(prefix=f"tx-{name}-", dir="/tmp"))
    folder.chmod(0o755)
    chores = 'read _; [ -z "$2" ] || "$2" down "$1"; [ -n "$KEEP_LABS" ] || rm -rf "$1"'
    janitor = subprocess.Popen(
        ["sh", "-c", chores, "janitor", folder, script or ""],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield folder
    finally:
        janitor.communicate(b"\n")
