"""Nothing that lacks the job's token has any effect on its leader."""

import contextlib
import json
import random
import socket
from pathlib import Path

import psutil
import pytest
from torchx.specs import AppState

from airflow_torchx.runtime.leader_socket import Link
from airflow_torchx.runtime.supervisor_sockets import MAX_WAITING
from tests.bare import client, shell, submit, wait_for_line
from tests.labs import wait_until

MESSAGES = [
    b'{"size": 1e999}\n',
    b'{"size": -1, "topic": "signalled", "signal": "SIGTERM"}\n',
    b'{"size": 0, "topic": "hello", "slot": 0, "host": "x", "address": "x", "port": 1}\n',
    b'{"size": 3, "topic": "exit", "exit": {"exit_code": 1}}\nabc',
    b"GET / HTTP/1.0\n\n",
    b"[" * 5000 + b"\n",
]
SCRAPS = [b"1e999", b"NaN", b"null", b"[]", b'"', b"\n", b"\0", b"\xff", b"9" * 5000, b"\\ud800", b""]


def fuzz(count):
    """Yield the messages, and then seeded corruptions of them."""
    yield from MESSAGES
    chance = random.Random(13)
    for _ in range(count):
        data = chance.choice(MESSAGES)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data) + 1)
            data = data[:at] + chance.choice([*SCRAPS, chance.randbytes(40)]) + data[at + chance.randrange(6) :]
        yield data


def listening(process):
    return [tuple(each.laddr) for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


@pytest.fixture
def joining(node_python, tmp_path):
    """A job whose port is open, as its supervisor waits for the file `join`. Its leader has few descriptors."""
    python = tmp_path / "python"
    # The leader starts its supervisors with sys.executable.
    python.write_text(
        "#!/bin/bash\nulimit -n 256\n"
        f'case "$*" in *runtime.supervisor*) until [ -e {tmp_path}/join ]; do sleep 0.1; done ;; esac\n'
        f'exec {node_python} -IS -c \'import runpy, sys; sys.executable = "{python}"; del sys.argv[:2]\n'
        'runpy.run_path(sys.argv[0], run_name="__main__")\' "$@"\n'
    )
    python.chmod(0o755)
    program = shell(f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.1; done")
    job = submit(client("local", python=str(python)), program)
    leader = psutil.Process(int(job.status().scheduler_id))
    wait_until(lambda: listening(leader), "the leader's port")
    yield job, leader
    (tmp_path / "join").touch()
    job.cancel()


def test_junk_floods_and_idle_connections_change_nothing(joining, tmp_path):
    job, leader = joining
    (address,) = listening(leader)
    assert address[0] == "127.0.0.1"
    token = json.loads(Path(job.status().job_dir, "plan.json").read_text())["token"].encode()
    near_misses = [token[:-1], token[:-1] + b"x" + MESSAGES[2], b" " + token]
    for junk in [*fuzz(500), *near_misses, b"x" * 20_000_000]:
        with socket.create_connection(address, timeout=60) as stranger:
            answer = b""
            with contextlib.suppress(ConnectionError):
                stranger.sendall(junk)
                with contextlib.suppress(OSError):
                    stranger.shutdown(socket.SHUT_WR)
                answer = stranger.recv(1)
            assert answer == b""

    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, timeout=60)) for _ in range(400)]
        assert idle[-MAX_WAITING - 1].recv(1) == b""
        (tmp_path / "join").touch()
        wait_for_line(job, "ready")
        assert idle[-1].recv(1) == b""
    assert listening(leader) == []
    (tmp_path / "go").touch()
    assert job.wait(60).state == AppState.SUCCEEDED


def test_the_parser_of_messages_raises_on_no_input():
    outcomes = set()
    for data in fuzz(3000):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.sendall(data or b"\n")
            messages = Link(ours).receive()
        outcomes.add("refused" if messages is None else "read" if messages else "incomplete")
    assert outcomes == {"refused", "read", "incomplete"}
