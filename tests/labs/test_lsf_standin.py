"""The stand-in is only worth testing against if it is as strict, and as awkward, as LSF."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.labs import wait_until


def run(*command, script="", **env):
    return subprocess.run(command, input=script, text=True, capture_output=True, env=os.environ | env, timeout=60)


def submit(*options, script):
    return re.search(r"Job <(\d+)>", run("bsub", *options, script=script).stdout)[1]


def end_of(lab, job_id):
    return wait_until(lambda: {job["state"] for job in lab.jobs() if job["id"] == job_id} & {"DONE", "EXIT"}).pop()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["bsub", "--queue", "normal", "true"], "illegal option"),
        (["bsub", "-W", "1:30:00", "true"], "Bad argument"),
        (["bsub", "-R", "span[hosts=1]]", "true"], "Bad resource requirement syntax. Job not submitted."),
        (["bsub", "-R", "select[hname!=node-1]", "true"], "Bad resource requirement syntax. Job not submitted."),
        (["bsub", "-gpu", "count=1", "true"], "Bad argument"),
        (["bjobs", "-json"], "-json needs -o"),
        (["bjobs", "-o", "status"], "not a valid field name"),
        (["bkill", "0"], "Illegal job ID"),
        (["blaunch", "-z", "lsf1", "true"], "only inside an LSF job"),
    ],
)
def test_it_refuses_what_lsf_does_not_document(lsf_standin, command, words):
    answer = run(*command)
    assert answer.returncode == 255
    assert words in answer.stderr


def test_tasks_on_two_hosts_reach_each_other_by_name(lsf_standin, tmp_path):
    (tmp_path / "first.py").write_text(
        "import socket, subprocess, sys\n"
        "server = socket.create_server(('', 0))\n"
        "address = socket.gethostname(), server.getsockname()[1]\n"
        "call = f'import socket; socket.create_connection({address}).send(socket.gethostname().encode())'\n"
        "subprocess.run(['blaunch', '-z', 'lsf2', '-no-shell', sys.executable, '-c', call])\n"
        "print(address[0], 'heard', server.accept()[0].recv(9).decode())\n"
    )
    options = ["-n", "2", "-R", "span[ptile=1]", "-o", str(tmp_path / "out")]
    job_id = submit(*options, script=f"{sys.executable} {tmp_path}/first.py")
    assert end_of(lsf_standin, job_id) == "DONE"
    assert (tmp_path / "out").read_text().endswith("lsf1 heard lsf2\n")


def test_a_daemon_that_is_down_looks_like_an_empty_queue(lsf_standin):
    with lsf_standin.site(down=True):
        answer = run("bjobs", "-o", "jobid stat", "-json", LSB_NTRIES="1")
    assert (answer.returncode, json.loads(answer.stdout)["RECORDS"]) == (255, [])


def test_an_old_job_is_only_in_the_older_event_logs(lsf_standin):
    job_id = submit(script="exit 3")
    lsf_standin.forget(job_id)
    assert run("bjobs", job_id).stderr == f"Job <{job_id}> is not found\n"
    assert run("bhist", "-l", job_id).stdout == "No matching job found\n"
    assert "Exited with exit code 3." in run("bhist", "-n", "0", "-l", job_id).stdout
