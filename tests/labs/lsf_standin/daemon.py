"""``python -m lsf_standin.daemon FOLDER UID`` serves the commands and the tests' controls until its stdin closes.

It runs in namespaces of its own, where the hosts' names resolve and the only network is loopback.
"""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

from . import res
from .cluster import HOSTS, Cluster
from .commands import COMMANDS, Usage


class Controls:
    """What an administrator, or bad luck, can do to the cluster. ``LsfLab`` has a method for each."""

    def __init__(self, cluster):
        self._cluster = cluster

    def configure(self, settings):
        before = self._cluster.site
        self._cluster.site = dataclasses.replace(before, **settings)
        return {name: getattr(before, name) for name in settings}

    def calls(self):
        return self._cluster.calls

    def jobs(self):
        return [
            {"id": job.full_id, "name": job.name, "state": job.state, "options": job.options, "script": job.script}
            | {"env": job.env, "shares": [dataclasses.asdict(share) for share in job.shares]}
            for job in self._cluster.jobs.values()
        ]

    def crowd(self, names):
        return [str(self._cluster.submit({"-J": name}, [], "true", {}, "/").id) for name in names]

    def purge(self, job_ids):
        for job_id in job_ids:
            del self._cluster.jobs[str(job_id)]

    def terminate(self, job_id, reason):
        if not self._job(job_id).finished:
            self._cluster.terminate(self._job(job_id), reason)

    def suspend(self, job_id, state):
        job = self._job(job_id)
        job.state = state
        job.signal(signal.SIGTSTP if job.parallel else signal.SIGSTOP)
        job.log("Suspended:  Job was preempted by a higher priority job")

    def resume(self, job_id):
        job = self._job(job_id)
        job.state = "RUN" if job.tasks else "PEND"
        job.signal(signal.SIGCONT)
        job.log("Running" if job.tasks else "Pending: Waiting for scheduling after resumed by user")

    def show_as(self, job_id, state):
        self._job(job_id).shown_as = state

    def forget(self, job_id, history):
        job = self._job(job_id)
        self._cluster.changed.wait_for(lambda: job.finished, timeout=120)
        job.cleaned = True
        if history:
            del self._cluster.jobs[job.full_id]

    def stop_host(self, host):
        self._cluster.stop_host(host)

    def start_host(self, host):
        self._cluster.dead_hosts.discard(host)

    def _job(self, job_id):
        return self._cluster.jobs[str(job_id)]


class Call(socketserver.StreamRequestHandler):
    """One run of a command, or one use of a control."""

    def handle(self):
        self.streams = socket.recv_fds(self.request, 1, 3)[1]
        try:
            if line := self.rfile.readline():
                name, self.args, self.env, self.cwd = json.loads(line)
                with self.server.cluster.changed:
                    self._send("exit", self._answer(self.server.cluster, name))
        finally:
            for stream in self.streams:
                os.close(stream)
            with contextlib.suppress(OSError):
                self.request.shutdown(socket.SHUT_RDWR)

    def _answer(self, cluster, name):
        if name not in COMMANDS:
            answer = getattr(Controls(cluster), name)(*self.args)
            cluster.dispatch()
            return answer
        cluster.calls.append([name, *self.args])
        if cluster.site.notice and name != "blaunch":
            self.out(cluster.site.notice)
        try:
            return COMMANDS[name](cluster, self)
        except Usage as error:
            self.err(f"{name}: {error}")
            return 255

    def out(self, text):
        self._send("stdout", text)

    def err(self, text):
        self._send("stderr", text)

    def stdin(self):
        self._send("stdin", None)
        return json.loads(self.rfile.readline() or '""')

    def wait_for_hangup(self):
        with contextlib.suppress(OSError):
            self.request.recv(1)

    def _send(self, kind, value):
        with contextlib.suppress(OSError):  # A client that gave up changes nothing for the daemon.
            self.wfile.write(json.dumps([kind, value]).encode() + b"\n")


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


def name_the_hosts(folder):
    entries = ["127.0.0.1 localhost", *(f"127.0.2.{number} {host}" for number, host in enumerate(HOSTS, 1))]
    # torch looks its peers up in IPv4-mapped form.
    (folder / "hosts").write_text("".join(f"{entry}\n::ffff:{entry}\n" for entry in entries))
    # getaddrinfo(AI_ADDRCONFIG) disregards 127.0.0.1, hence the second address.
    script = 'mount --bind "$0" /etc/hosts; ip link set lo up; ip address add 10.255.255.1/32 dev lo'
    subprocess.run(["sh", "-ec", script, folder / "hosts"], check=True, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})


def main(folder, uid):
    name_the_hosts(folder)
    (folder / "spool").mkdir(mode=0o700)
    with Server(str(folder / "socket"), Call) as server:
        for name in ("spool", "socket"):
            os.chown(folder / name, uid, -1)
        server.cluster = Cluster(folder / "spool", uid)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print("ready", flush=True)
        sys.stdin.read()
        server.cluster.changed.acquire()
        res.signal_below(os.getpid(), signal.SIGSTOP)
        res.signal_below(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
