"""The ``lsf_lab`` fixture: the LSF stand-in, or, with ``LSF_SITE_CFG`` set, whichever ``bsub`` is on PATH.

``LSF_SITE_CFG`` holds the site's ``cfg`` as JSON: ``{}``, or ``{"lsf_queue": "short", "job_root": "/shared/test"}``.
A real cluster takes no faults from us, so tests that inject one use ``lsf_standin``, which is always the stand-in.
"""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.labs import LABS, state_dir

COMMANDS = ("bsub", "bjobs", "bhist", "bkill", "blaunch", "bhosts", "bqueues")


def _connection(cfg):
    return {"conn_type": "torchx", "extra": {"scheduler": "lsf", "cfg": cfg}}


@dataclass
class SiteLsf:
    """A real cluster, reached through the commands on PATH."""

    connection: dict


class LsfLab:
    """A running stand-in with the hosts lsf1, lsf2 and lsf3. Its commands are in ``bin``."""

    hosts = ("lsf1", "lsf2", "lsf3")

    def __init__(self, folder: Path):
        self.folder = folder
        self.bin = folder / "bin"
        self.job_root = folder / "jobs"
        self.connection = _connection({"job_root": str(self.job_root)})

    @classmethod
    @contextlib.contextmanager
    def running(cls, uid=0):
        """Start the stand-in and put its commands first on PATH. Without root, it uses a user namespace.

        With the ``uid`` of another user, who may be unable to read this checkout, it is theirs and not on our PATH.
        """
        with state_dir("lsf") as folder, pytest.MonkeyPatch.context() as patch:
            lab = cls(folder)
            lab._install_commands("/usr/bin/python3" if uid else sys.executable)
            if not uid:
                patch.setenv("PATH", str(lab.bin), prepend=os.pathsep)
            namespaces = ["--net", "--mount", "--uts", *(["--map-root-user"] if os.geteuid() else [])]
            command = ["unshare", *namespaces, sys.executable, "-m", "lsf_standin.daemon", folder, str(uid)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen(command, cwd=LABS, start_new_session=True, **pipes) as daemon:
                if not daemon.stdout.readline():
                    raise RuntimeError(
                        "The LSF stand-in did not start. It needs unshare, ip, and root or user namespaces."
                    )
                yield lab

    def _install_commands(self, python):
        self.bin.mkdir()
        source = shutil.copy(LABS / "lsf_standin/client.py", self.folder)
        client = shlex.join([python, "-IS", source, str(self.folder / "socket")])
        for name in COMMANDS:
            (self.bin / name).write_text(f'#!/bin/bash -p\nexec {client} {name} "$@"\n')
            (self.bin / name).chmod(0o755)

    def _control(self, name, *args):
        with socket.socket(socket.AF_UNIX) as daemon:
            daemon.connect(str(self.folder / "socket"))
            daemon.sendall(b"." + json.dumps([name, args, {}, "/"]).encode() + b"\n")
            with daemon.makefile() as answers:
                return json.loads(answers.readline())[1]

    def configure(self, **settings):
        """Change fields of ``lsf_standin.cluster.Site``, and return what they were."""
        return self._control("configure", settings)

    @contextlib.contextmanager
    def site(self, **settings):
        """Run a block on a site with other settings or with faults, such as ``down=True`` or ``bsub="stalls"``."""
        before = self.configure(**settings)
        try:
            yield
        finally:
            self.configure(**before)

    @contextlib.contextmanager
    def counting(self):
        """Give a list that, after the block, holds each LSF command run in it."""
        calls, before = [], len(self._control("calls"))
        yield calls
        calls += self._control("calls")[before:]

    def jobs(self, name=""):
        """The jobs whose names hold ``name``: id, name, state, options, script, env and shares of hosts."""
        return [job for job in self._control("jobs") if name in job["name"]]

    @contextlib.contextmanager
    def crowd(self, names):
        """Give the ids of jobs that pend under these names for the length of a block. Quicker than bsub by far."""
        job_ids = self._control("crowd", names)
        try:
            yield job_ids
        finally:
            self._control("purge", job_ids)

    def terminate(self, job_id, reason):
        """End a job as LSF would for a ``TERM_`` reason. ``TERM_REQUEUE_ADMIN`` also requeues it."""
        self._control("terminate", job_id, reason)

    def suspend(self, job_id, state="SSUSP"):
        self._control("suspend", job_id, state)

    def resume(self, job_id):
        self._control("resume", job_id)

    def show_as(self, job_id, state):
        """Have bjobs report this state whatever the job does. ``"MISSING"`` hides the job; ``""`` undoes it."""
        self._control("show_as", job_id, state)

    def forget(self, job_id, history=False):
        """Once the job has ended, drop it from bjobs, and with ``history`` from bhist too."""
        self._control("forget", job_id, history)

    @contextlib.contextmanager
    def host_down(self, host):
        """Cut a host's power for the length of a block."""
        self._control("stop_host", host)
        try:
            yield
        finally:
            self._control("start_host", host)


@pytest.fixture(scope="session")
def lsf_standin():
    with LsfLab.running() as lab:
        yield lab


@pytest.fixture(scope="session")
def lsf_lab(request):
    if cfg := os.environ.get("LSF_SITE_CFG"):
        return SiteLsf(_connection(json.loads(cfg)))
    return request.getfixturevalue("lsf_standin")
