"""Calls over one connection: what they cost, and how they end."""

import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.runtime import atomic_files, remote_ops
from tests.labs import wait_until

pytestmark = pytest.mark.ssh

FORK = multiprocessing.get_context("fork")


def shell(transport, script):
    return transport.call(remote_ops.run, ["sh", "-c", script], "", 300, {})["stdout"].strip()


def server(transport):
    return int(shell(transport, "echo $PPID"))


def gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_threads_share_one_connection_and_do_not_wait_for_each_other(ssh, relay):
    meet = "mkdir -p ~/met; touch ~/met/$$; until [ $(ls ~/met | wc -l) = 8 ]; do sleep 0.1; done; echo $PPID"
    with ThreadPoolExecutor(8) as threads:
        servers = set(threads.map(lambda _: shell(ssh(), meet), range(8)))
    assert len(servers) == relay.connections == 1
    assert servers != {""}


def test_bytes_travel_as_they_are(ssh, sshd, relay):
    transport, path, data = ssh(), f"{sshd.home('bash')}/blob", random.Random(0).randbytes(5_000_000)
    transport.call(remote_ops.write, {path: data}, replace=False)
    assert transport.call(remote_ops.read, [(path, 1, len(data), False)]) == [[1, data[1:], len(data)]]
    assert len(data) < relay.received < relay.sent < 1.05 * len(data)


def test_an_error_of_the_disk_is_raised_as_it_was(ssh):
    with pytest.raises(PermissionError) as raised:
        ssh().call(remote_ops.write, {"/etc/not-ours/file": b""})
    assert raised.value.filename == "/etc/not-ours"


def test_a_fork_gets_a_connection_of_its_own_and_leaves_its_parents_alone(ssh, relay):
    transport, answers = ssh(), FORK.SimpleQueue()
    ours = server(transport)
    child = FORK.Process(target=lambda: answers.put(server(transport)))
    child.start()
    theirs = answers.get()
    child.join()
    assert ours == server(transport) != theirs
    assert relay.connections == 2
    wait_until(lambda: gone(theirs), "the child's Python to leave the login node")


def test_a_killed_worker_leaves_nothing_on_the_login_node_though_its_fork_lives(ssh):
    answers, (release, hold) = FORK.SimpleQueue(), os.pipe()

    def worker():
        answers.put(server(ssh()))
        if not os.fork():
            os.close(hold)
            os.read(release, 1)
        os._exit(0)

    FORK.Process(target=worker).start()
    try:
        pid = answers.get()
        wait_until(lambda: gone(pid), "the worker's Python to leave the login node", timeout=60)
    finally:
        os.close(hold)
        os.close(release)


def test_a_call_that_hangs_ends_at_its_timeout_and_the_next_one_works(ssh, sshd):
    fifo = sshd.home("bash") / "dead-disk"
    os.mkfifo(fifo)
    transport = ssh(cmd_timeout=3)
    wait_until(lambda: answers(transport))
    with pytest.raises(ClusterUnreachable, match="read gave no answer in 3 s"):
        transport.call(atomic_files.read, str(fifo))
    fifo.write_text("")
    wait_until(lambda: answers(transport))


def test_keep_alives_notice_a_network_that_went_silent(ssh, relay):
    transport = ssh(keepalive_interval=2, cmd_timeout=600)
    wait_until(lambda: answers(transport))
    relay.silent = True
    with pytest.raises(ClusterUnreachable, match="keepalive"):
        transport.call(remote_ops.expand, "~")
    relay.silent = False
    wait_until(lambda: answers(transport))


def test_a_python_that_the_site_killed_is_started_again(ssh):
    transport = ssh()
    with pytest.raises(ClusterUnreachable):
        shell(transport, "kill -KILL $PPID")
    assert answers(transport)


def answers(transport):
    try:
        return transport.call(remote_ops.expand, "~")
    except ClusterUnreachable:
        return None
