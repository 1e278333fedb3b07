"""Following a build to its end, from the worker or from a node."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import TypedDict

from airflow_torchx.runtime import remote_ops
from airflow_torchx.runtime.text import readable
from airflow_torchx.runtime.venvs import builds

#: How many killed builds one job waits for. A login node that kills greedy processes will do so every time.
_MAX_BUILDS = 2
_LONGEST_PAUSE = 2.0
_QUOTED_LINES = 40


class Started(TypedDict):
    path: str
    ready: bool


class BuildError(Exception):
    """An environment could not be built. The message's first line is the cause."""


class BuildKilled(BuildError):
    pass


def progress(path: str, offset: int) -> tuple[str, bytes]:
    """Return a build's state, and its log's whole lines after ``offset``."""
    build = builds.Build(path)
    state = build.state()  # First, so that an ended build shows all of its log.
    ((_, data, _),) = remote_ops.read([(build.log, offset, 1 << 24, False)])
    return state, data[: data.rfind(b"\n") + 1]


def wait(
    start: Callable[[], Started], poll: Callable[[str, int], tuple[str, bytes]], report: Callable[[str], None]
) -> str:
    """Return the environment's folder once it is ready, and report its build's output until then."""
    for _ in range(_MAX_BUILDS):
        build = start()
        if build["ready"]:
            return build["path"]
        report(f"Waiting for the requirements to be installed in {build['path']}")
        state, log, pause = builds.RUNNING, b"", 0.05
        while state == builds.RUNNING:
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
            state, data = poll(build["path"], len(log))
            log += data
            for line in filter(None, readable(data).splitlines()):
                report(line)
        if state == builds.READY:
            return build["path"]
        if state == builds.FAILED:
            raise BuildError(_explain(readable(log)))
        report("The build was killed")
    raise BuildKilled(f"the build of the requirements was killed {_MAX_BUILDS} times, perhaps for want of memory")


def _explain(log: str) -> str:
    """Return the first error of a build's log on one line, and then the log's end."""
    first = re.search(r"^\s*(?:error:|ERROR:|\xd7)(.*(?:\n[ \t].*)*)", log, re.MULTILINE)
    lines = log.strip().splitlines()
    words = re.sub("[\u2500-\u25ff]", " ", first[1] if first else "".join(lines[-1:])).split()
    return "\n".join([f"the requirements cannot be installed: {' '.join(words)[:1000]}", *lines[-_QUOTED_LINES:]])
