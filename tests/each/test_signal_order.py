"""A scheduler that signals every process of a job may reach an item before its supervisor. The test is the leader."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil

from airflow_torchx.backends.planning import make_plan
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.runtime.leader_socket import Link
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.spec import JobParams, build_spec
from tests.labs import wait_until

# It waits for longer than a loaded machine can keep the test from sending the second signal.
SUPERVISOR = """
import sys
from airflow_torchx.runtime import supervisor
from airflow_torchx.runtime.each import item

item._SIGNAL_WAIT_SHARE, item._LONGEST_SIGNAL_WAIT = 1e6, 120
supervisor.main(sys.argv[1:])
"""
ITEM = "trap 'exit 0' TERM; echo $$ >pid.tmp; mv pid.tmp pid; while :; do sleep 0.1; done"


def test_an_item_that_exits_0_before_its_supervisor_is_signalled_is_reported_as_signalled(hook, tmp_path):
    params = JobParams(entrypoint="bash", args=["-c", ITEM], each=[1], workdir=str(tmp_path))
    spec = build_spec(params, hook.cluster, folder=None, default_name="sweep")
    plan = make_plan(spec, "sweep-tx0123456789ab", "handle", JobRoot(str(tmp_path)), hook.cluster.options)
    with open(JobFolder(str(tmp_path)).plan, "w") as file:
        json.dump(plan, file)
    item = {"index": 0, "json": "1", "replaces": False}
    start = {"replica": 0, "item": item, "rank0_host": "", "rank0_port": 0, "restarts": 0, "role_hosts": {}}

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        arguments = [tmp_path, "127.0.0.1", str(server.getsockname()[1]), "0"]
        with subprocess.Popen([sys.executable, "-c", SUPERVISOR, *arguments]) as supervisor:
            connection, _ = server.accept()
            with connection, connection.makefile("rb") as messages:
                messages.read(len(plan["token"]))
                Link(connection).send("welcome", node_timeout=300, run=0)
                messages.readline()
                Link(connection).send("start", **start)

                wait_until((tmp_path / "pid").exists)
                pid = int((tmp_path / "pid").read_text())
                os.kill(pid, signal.SIGTERM)
                wait_until(lambda: not psutil.pid_exists(pid))
                supervisor.terminate()
                ended = next(each["exit"] for each in map(json.loads, messages) if each["topic"] == "exit")
    assert (ended["exit_code"], ended["signalled"]) == (0, True)
