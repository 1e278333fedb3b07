"""The machine as a scheduler. A job is alive while its leader or a supervisor holds its lock."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
from typing import ClassVar

from airflow_torchx.node import clerk, record
from airflow_torchx.node.allocation import Allocation
from airflow_torchx.node.record import JobFolder


def detach(leader: list[str], path: str, more_path: str | None) -> str:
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
        with contextlib.suppress(FileNotFoundError), open(_lock(path) if path else "", "r+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                pids[app_id] = record.read(JobFolder(path or "").claim) or lock.read().strip()
    return pids


class Machine(Allocation):
    enforces_limits = False
    interruptions: ClassVar[dict[str, str]] = {"SIGTERM": "lost", "SIGHUP": "lost", "SIGINT": "cancelled"}
    lock: int

    def start_supervisors(self, port: int) -> None:
        shares = [role["gpus"] for role in self.plan["roles"] for _ in range(role["seats"])]
        gpus = iter(_gpus(sum(shares))) if self.plan["scheduler"]["share_gpus"] and any(shares) else None
        for seat, share in enumerate(shares):
            env = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(itertools.islice(gpus, share))} if gpus else None
            self.spawn(self.supervisor_command(port, seat), env, keep=[self.lock])


def main(arguments: list[str]) -> int:
    from airflow_torchx.node.leader import lead

    folder = JobFolder(arguments[0])
    plan = record.read_plan(folder)
    lock = os.open(_lock(folder.path), os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(lock, fcntl.LOCK_SH)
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
