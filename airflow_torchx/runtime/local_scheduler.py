"""The ``local`` scheduler, which runs a job on this machine.

On its own machine, a job is alive while its leader runs or a supervisor holds its lock. Other machines may not see that
lock, so they go by the leader's record and its heartbeat.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import signal
import socket
import time
from typing import TYPE_CHECKING, ClassVar

from airflow_torchx.runtime import atomic_files, processes, record, remote_ops, uncached
from airflow_torchx.runtime.allocation import Allocation
from airflow_torchx.runtime.plan import slot_roles
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.text import last_line

if TYPE_CHECKING:
    from airflow_torchx.runtime.replica_group import ReplicaGroup

_LOCK = "running.lock"
#: Names the machine and the pid of the key's one leader. The first to write it wins.
_OWNER = "owner.json"


def detach(leader: list[str], more_path: str | None) -> str:
    """Start the leader. Return its pid once it holds the lock, or else what went wrong."""
    env = remote_ops.variables({})
    env["PATH"] = os.pathsep.join(filter(None, [env.get("PATH", os.defpath), more_path]))
    done = remote_ops.run(leader, "", 120, {"keep": [], "set": env})
    output = done["stdout"].strip() or last_line(done["stderr"])
    for number in atomic_files.FULL:
        if output.startswith(f"OSError: [Errno {number}]"):
            raise OSError(number, os.strerror(number), leader[-1])
    return output


def memory_mb() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20


def running(roots: list[str], app_ids: list[str], longest_silence: float) -> dict[str, str]:
    """Return the leader's pid for each job that is alive, or that runs elsewhere and may be."""
    pids = {}
    for app_id in app_ids:
        path = remote_ops.find(roots, app_id)
        if path and (pid := _live_leader(JobFolder(path), longest_silence)):
            pids[app_id] = pid
    return pids


def _live_leader(folder: JobFolder, longest_silence: float) -> str | None:
    lock_file, owner_file = f"{folder.path}/{_LOCK}", f"{folder.path}/{_OWNER}"
    try:
        lock = open(lock_file, opener=uncached.open_current)  # noqa: SIM115 - only the opening may fail so.
    except FileNotFoundError:
        return None
    with lock:
        # A shared lock, so that two readers do not take each other for the job.
        is_free = _try_lock(lock.fileno(), fcntl.LOCK_SH)
        owner = json.loads(atomic_files.read(owner_file) or "{}")
        pid = owner.get("pid") or atomic_files.read(folder.claim) or lock.read().strip()
    if is_free is False:
        return pid
    if is_free and owner.get("machine") == _this_machine():
        return pid if _is_leader(pid, folder) else None  # Each mount of a disk may have locks of its own.
    try:
        last = record.decode(atomic_files.read(folder.record) or "") if uncached.exists(folder.record) else None
    except ValueError:  # The caller reads the record too, and reports that.
        return None
    # A job from an earlier release names no owner, but its record names its host.
    if last and (last["ended"] or (is_free and not owner and last["host"] == socket.gethostname())):
        return None
    times = [os.stat(path).st_mtime for path in (folder.record, folder.claim, owner_file) if uncached.exists(path)]
    return pid if time.time() - max(times, default=0) <= longest_silence else None


def _is_leader(pid: str, folder: JobFolder) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
        return os.fsencode(os.path.basename(folder.path)) in command.read()
    return False


class LocalAllocation(Allocation):
    enforces_limits = grants_gpus = False
    interruptions: ClassVar[dict[str, str]] = {"SIGTERM": "lost", "SIGHUP": "lost", "SIGINT": "cancelled"}
    lock: int
    _dead_supervisors = 0

    def start_supervisors(self, port: int) -> None:
        shares = [role["gpus"] for role in slot_roles(self.plan)]
        devices = iter(gpus(sum(shares))) if self.plan["scheduler"]["share_gpus"] and any(shares) else None
        for slot, share in enumerate(shares):
            own = {"CUDA_VISIBLE_DEVICES": ",".join(itertools.islice(devices, share))} if devices else {}
            self.spawn(self.supervisor_command(port, slot), {**os.environ, **own}, keep=[self.lock])

    def update_group(self, group: ReplicaGroup) -> None:
        """End what a killed supervisor left running, as a spare may be taking over its replica."""
        alive = [launcher.pid for launcher in self._launchers if launcher.poll() is None]
        dead = len(self._launchers) - len(alive)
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
    from airflow_torchx.runtime.leader import lead

    folder = JobFolder(arguments[0])
    plan = record.read_plan(folder)
    lock = os.open(f"{folder.path}/{_LOCK}", os.O_RDWR | os.O_CREAT, 0o600)
    log = os.open(folder.scheduler_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    owner = f"{folder.path}/{_OWNER}"
    while _try_lock(lock, fcntl.LOCK_EX) is False and not uncached.exists(owner):
        time.sleep(0.01)
    # An orphan is out of reach of whatever ends the worker and its children.
    if os.fork():
        return 0
    # Two machines can have the same pid, so the claim alone would not tell their leaders apart.
    me = {"machine": _this_machine(), "pid": str(os.getpid())}
    atomic_files.write(owner, json.dumps(me).encode(), replace=False)
    while not (first := atomic_files.read(owner)):
        time.sleep(0.01)
    print(json.loads(first)["pid"], flush=True)
    if json.loads(first) != me:  # The key has its job already.
        return 0
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    allocation = LocalAllocation(folder, plan, str(os.getpid()))
    allocation.lock = lock
    return lead(allocation)


def _this_machine() -> str:
    """Return the host's name, which two machines may share, and the id of its boot."""
    with contextlib.suppress(FileNotFoundError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} {boot.read().strip()}"
    return socket.gethostname()


def _try_lock(lock: int, mode: int) -> bool | None:
    """Take a lock, and return whether that worked, or None if the disk has no locks."""
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def gpus(needed: int) -> list[str]:
    """Return this machine's GPUs, or raise ``OSError`` if there are fewer than ``needed``."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        found = [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu not in ("", "-1")]
    else:
        done = remote_ops.run(["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], "", 60, {})
        found = done["stdout"].split() if done["code"] == 0 else []
    if len(found) < needed:
        raise OSError(f"the replicas ask for {needed} GPUs in all, and this machine has {len(found)}; lower gpu")
    return found
