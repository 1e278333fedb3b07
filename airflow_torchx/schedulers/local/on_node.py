"""The machine as a scheduler. A job is alive while its leader or a supervisor holds its lock."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import signal
import time
from typing import TYPE_CHECKING, ClassVar

from airflow_torchx.node import clerk, processes, record
from airflow_torchx.node.allocation import Allocation
from airflow_torchx.node.record import JobFolder

if TYPE_CHECKING:
    from airflow_torchx.node.gang import Gang


def detach(leader: list[str], more_path: str | None) -> str:
    """Start the leader. Return its pid once it holds the lock, or else what went wrong."""
    env = clerk.variables({})
    env["PATH"] = os.pathsep.join(filter(None, [env.get("PATH", os.defpath), more_path]))
    done = clerk.run(leader, "", 120, {"keep": [], "set": env})
    return done["stdout"].strip() or done["stderr"].strip().rpartition("\n")[2]


def running(roots: list[str], app_ids: list[str]) -> dict[str, str]:
    """Return the leader's pid for each job that is alive."""
    pids = {}
    for app_id in app_ids:
        path = clerk.find(roots, app_id)
        if path:
            with contextlib.suppress(FileNotFoundError), open(_lock(path)) as lock:
                # A shared lock, so that two who look at once do not take each other for the job.
                if not _took(lock.fileno(), fcntl.LOCK_SH):
                    pids[app_id] = record.read(JobFolder(path).claim) or lock.read().strip()
    return pids


class Machine(Allocation):
    enforces_limits = False
    interruptions: ClassVar[dict[str, str]] = {"SIGTERM": "lost", "SIGHUP": "lost", "SIGINT": "cancelled"}
    lock: int
    _dead_supervisors = 0

    def start_supervisors(self, port: int) -> None:
        shares = [role["gpus"] for role in record.seat_roles(self.plan)]
        gpus = iter(_gpus(sum(shares))) if self.plan["scheduler"]["share_gpus"] and any(shares) else None
        for seat, share in enumerate(shares):
            env = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(itertools.islice(gpus, share))} if gpus else None
            self.spawn(self.supervisor_command(port, seat), env, keep=[self.lock])

    def brief(self, gang: Gang) -> None:
        """End what a killed supervisor left running, as a spare may be taking over its replica."""
        alive = [starter.pid for starter in self._starters if starter.poll() is None]
        dead = len(self._starters) - len(alive)
        if dead > self._dead_supervisors:
            family, supervised = processes.descendants(), set(alive)
            for process in family:
                if process.parent in supervised:
                    supervised.add(process.pid)
            orphans = [process for process in family if process.pid not in supervised]
            processes.send(orphans, signal.SIGKILL)
            if not orphans:
                self._dead_supervisors = dead


def main(arguments: list[str]) -> int:
    from airflow_torchx.node.leader import lead

    folder = JobFolder(arguments[0])
    plan = record.read_plan(folder)
    lock = os.open(_lock(folder.path), os.O_RDWR | os.O_CREAT, 0o600)
    while not _took(lock, fcntl.LOCK_EX):
        if not _took(lock, fcntl.LOCK_SH) and (holder := record.read(folder.claim)):  # The key has its job already.
            print(holder)
            return 0
        fcntl.flock(lock, fcntl.LOCK_UN)
        time.sleep(0.01)
    # An orphan is out of reach of whatever ends the worker and its children.
    pid = os.fork()
    if pid:
        os.write(lock, f"{pid:<20}".encode())
        print(pid)
        return 0
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(folder.scheduler_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), descriptor)
    machine = Machine(folder, plan, str(os.getpid()))
    machine.lock = lock
    return lead(machine)


def _lock(path: str) -> str:
    return f"{path}/running.lock"


def _took(lock: int, mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _gpus(needed: int) -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    else:
        listing = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        done = clerk.run(listing, "", 60, {})
        gpus = done["stdout"].split() if done["code"] == 0 else []
    if len(gpus) < needed:
        raise OSError(f"the replicas ask for {needed} GPUs in all, and this machine has {len(gpus)}; lower gpu")
    return gpus
