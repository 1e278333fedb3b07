"""What a replica's output costs the file system. strace counts the calls on its log files, from the job's start to its
end, while it prints 500 lines a second to stdout and stderr in turn. The delay is from printing a line to reading it.
"""

from __future__ import annotations

import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.table import Row
from tests.bare import client, role, submit

CHATTER = """
import sys, time
end, number = time.monotonic() + float(sys.argv[1]), 0
while time.monotonic() < end:
    number += 1
    print(time.time(), file=(sys.stdout, sys.stderr)[number % 2])
    time.sleep(0.002)
"""


class Cost(NamedTuple):
    lines: int
    opens: int
    writes: int
    #: The most seconds for which a line was printed but could not be read.
    delay: float


def chatter(seconds: float) -> Cost:
    with tempfile.TemporaryDirectory() as root:
        trace, python = Path(root, "trace"), Path(root, "python")
        # With -DD, strace runs apart from the job, which can then detach as usual.
        tracing = f"strace -DD -f -y --seccomp-bpf -e trace=openat,write -o {trace}"
        python.write_text(
            f'#!/bin/sh\n{tracing} {sys.executable} "$@" >{root}/pid 2>&1\n'
            f"until [ -s {root}/pid ]; do sleep 0.05; done; cat {root}/pid\n"
        )
        python.chmod(0o755)
        job = submit(client("local", job_root=root, python=str(python)), role(sys.executable, "-c", CHATTER, seconds))
        seen, delay, ended = 0, 0.0, False
        while not ended:
            time.sleep(0.05)
            ended, lines = job.status().ended, list(job.logs())
            delay = max([delay, *(time.time() - float(line) for line in lines[seen:])])
            seen = len(lines)
        calls = re.findall(r"(openat|write)\(.*/replicas/worker\.0/\w+\.(?:log|copy)", trace.read_text())
    return Cost(seen, calls.count("openat"), calls.count("write"), delay)


def measure() -> list[Row]:
    seconds = 20
    lines, opens, writes, delay = chatter(seconds)
    what = f"A replica that prints {lines:,} lines in {seconds} s"
    return [
        Row(f"{what}: opens of its logs", f"{opens} in all", "at most 1 a second", opens <= seconds),
        Row(f"{what}: writes", f"{writes / seconds:.1f} a second", "at most 5 a second", writes <= 5 * seconds),
        Row(f"{what}: until a line can be read", f"{delay:.1f} s", "at most 2 s", delay <= 2),
    ]
