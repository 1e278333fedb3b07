"""The program of the conformance jobs: `probe.py ACTION FOLDER ARGS...`. It needs only Python 3.8.

FOLDER is the test's own, where replicas leave marks that do not depend on the code under test.
"""

import fcntl
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

REPLICA = int(os.environ["TORCHX_REPLICA_ID"])
FOLDER = Path(sys.argv[2])


def mark(name):
    """Leave a mark, and return how many of that name there now are."""
    with (FOLDER / name).open("a") as file:
        file.write("x")
        return file.tell()


def wait_for(name, count=1):
    while not ((FOLDER / name).exists() and (FOLDER / name).stat().st_size >= count):
        time.sleep(0.05)


def write_result(text):
    Path(os.environ["TORCHX_RESULT_FILE"]).write_text(text)


def meet_at_rank0():
    address = os.environ["TORCHX_RANK0_HOST"], int(os.environ["TORCHX_RANK0_PORT"])
    if REPLICA == 0:
        with socket.create_server(("", address[1])) as server:
            return server.accept()[0].recv(100).decode()
    while True:
        try:
            with socket.create_connection(address) as line:
                return line.sendall(b"hello from 1")
        except ConnectionRefusedError:
            time.sleep(0.05)


def look_around(role, *args):
    seen = {"args": args, "env": dict(os.environ), "host": socket.gethostname()}
    (FOLDER / f"{role}.{REPLICA}.json").write_text(json.dumps(seen))
    for number in range(5):
        print(f"out {number} of {role}/{REPLICA}")
    print(f"err of {role}/{REPLICA}", file=sys.stderr)
    if role == "trainer":
        write_result(json.dumps({"replica": REPLICA, "heard": meet_at_rank0()}))
    else:
        os.write(1, b"nul \0, not UTF-8 \xff, no newline")


def succeed(result=None):
    mark("runs")
    if result:
        write_result(result)


def on_request_to_stop(handler):
    signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGINT, handler)  # bkill sends this first, to every process of the job.


def obey(*_):
    mark(f"terminated.{REPLICA}")  # A scheduler that signals every process makes this happen twice.
    sys.exit(143)


def hold():
    """Run until stopped, with a child that leaves the session and ignores SIGTERM. Both hold a lock while they live."""
    lock = (FOLDER / "alive").open("a")
    fcntl.flock(lock, fcntl.LOCK_SH)
    on_request_to_stop(obey)
    print("holding")
    if os.fork() == 0:
        os.setsid()
        on_request_to_stop(signal.SIG_IGN)
        mark("holding")
    time.sleep(600)


def fail_in_replica_1():
    if REPLICA != 1:
        return hold()
    wait_for("holding")
    raise ValueError("bad batch")


def fail_at_first(failures):
    """Replica 1 fails that many times. Replica 0 waits for it to get past that."""
    runs = mark(f"runs.{REPLICA}")
    print(f"run {runs}")
    mark(f"checkpoints.{Path(os.environ['TORCHX_CHECKPOINT_DIR']).name}")
    if REPLICA == 0:
        return wait_for("recovered")
    wait_for("runs.0", runs if os.environ["POLICY"] == "APPLICATION" else 1)
    return sys.exit(3) if runs <= int(failures) else mark("recovered")


def talk():
    print("first")
    wait_for("go on")
    print("last")


def diverge():
    for step in (1, 2):
        with open(os.environ["TORCHX_METRICS_FILE"], "a") as file:
            print(json.dumps({"step": step, "loss": 10**step}), file=file)
        print(f"step {step}")
        wait_for("go on")
    raise ValueError("the loss diverged")


def serve(port):
    lock = (FOLDER / "alive").open("a")
    fcntl.flock(lock, fcntl.LOCK_SH)
    with socket.create_server(("", int(port))) as server:
        while True:
            server.accept()[0].sendall(b'"served"')


def ask_server(port):
    events = Path(os.environ["TORCHX_CHECKPOINT_DIR"], f"events.out.tfevents.{int(time.time())}")
    events.write_bytes(next((FOLDER / "events").iterdir()).read_bytes())
    while True:
        try:
            with socket.create_connection((os.environ["TORCHX_HOSTS_SERVER"], int(port))) as line:
                return write_result(line.recv(100).decode())
        except ConnectionRefusedError:
            time.sleep(0.05)


globals()[sys.argv[1]](*sys.argv[3:])
