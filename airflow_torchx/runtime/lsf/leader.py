"""Inside an LSF job: the first host leads, and blaunch starts the supervisors on the others."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
from collections import Counter
from typing import ClassVar

from airflow_torchx.runtime import record, remote_ops
from airflow_torchx.runtime.allocation import Allocation, module_command, own_names
from airflow_torchx.runtime.leader import lead
from airflow_torchx.runtime.plan import slot_roles
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.usage.meter import Allocated


class LsfAllocation(Allocation):
    # LSF ends a job with SIGINT, then SIGTERM, whatever its reason. Only the run limit has a signal of its own.
    interruptions: ClassVar[dict[str, str]] = {**Allocation.interruptions, "SIGUSR2": "time_limit"}

    def addresses(self) -> list[str]:
        hosts = slot_hosts()
        if len(set(hosts)) == 1:
            return super().addresses()
        names = own_names(hosts[0])
        with contextlib.suppress(OSError):  # LSF has a host file of its own, so other hosts may not resolve our names.
            names += [address for address in socket.gethostbyname_ex(names[-1])[2] if not address.startswith("127.")]
        return names

    def allocated(self) -> Allocated:
        allocated = super().allocated()._replace(cpus=len(slot_hosts()))
        if self.plan["scheduler"]["slots"]:
            return allocated
        # A batch script. LSF counts GPUs by the host, and names only this host's.
        hosts, gpus = len(set(slot_hosts())), os.environ.get("CUDA_VISIBLE_DEVICES")
        return allocated._replace(gpus=hosts * len(gpus.split(",")) if gpus else 0, is_sampled=hosts == 1)

    def start_supervisors(self, port: int) -> None:
        if not self.plan["scheduler"]["slots"]:  # A batch script, which runs here and calls blaunch itself.
            super().start_supervisors(port)
            return
        hosts, first = slot_hosts(), 0
        gpus = [role["gpus"] for role in slot_roles(self.plan)]
        taken: Counter[str] = Counter()
        # Each of our slots takes one or more of the job slots that LSF counts.
        for slot, width in enumerate(self.plan["scheduler"]["slots"]):
            if first + width > len(hosts):
                raise OSError(f"LSF gave the job only {len(hosts)} slots; does the site's esub change -n?")
            host = hosts[first]
            share = f"{taken[host]}:{taken[host] + gpus[slot]}" if any(gpus) else "all"
            command = module_command(f"{__package__}.assign_gpus", host, share, *self.supervisor_command(port, slot))
            # A shell in between would die of the run limit's SIGUSR2, and take the supervisor with it.
            self.spawn(command if host == hosts[0] else ["blaunch", "-z", host, "-no-shell", *command])
            first += width
            taken[host] += gpus[slot]

    def is_script(self) -> bool:
        return not self.plan["scheduler"]["slots"]

    def node_check_commands(self) -> list[tuple[list[str], remote_ops.Environment]]:
        hosts = list(dict.fromkeys(slot_hosts()))
        check = module_command("airflow_torchx.runtime.node_check", self.folder.path)
        return [(["blaunch", "-z", host, "-no-shell", *check, host], {}) for host in hosts] if hosts[1:] else []

    def grace_after(self, name: str) -> float | None:
        """Keep the grace period at the run limit, where LSF would let the job hold its hosts for ten more minutes."""
        return self.plan["grace"] if name == "SIGUSR2" else None

    def seconds_left(self) -> float | None:
        """Return the run limit, which is in whole minutes, and may be the queue's own or a script's."""
        minutes = self.plan["scheduler"]["minutes"]
        if minutes:
            return float(minutes) * 60
        return self.current_seconds_left(0) if self.plan["checkpoint_signal"] else None

    def current_seconds_left(self, elapsed: float) -> float | None:
        listing = remote_ops.run(["bjobs", "-UF", self.scheduler_id], "", 30, {})["stdout"]
        limit = re.search(r"^\s*RUNLIMIT\s+([\d.]+) min", listing, re.MULTILINE)
        return float(limit[1]) * 60 - elapsed if limit else None


def slot_hosts() -> list[str]:
    """Return the host of each of LSF's job slots, starting with this one."""
    words = os.environ["LSB_MCPU_HOSTS"].split()
    return [host for host, slots in zip(words[::2], words[1::2]) for _ in range(int(slots))]


def main(arguments: list[str]) -> int:
    folder = JobFolder(arguments[0])
    os.environ["TORCHX_HOST_NAME"] = slot_hosts()[0]
    # LSF suspends a parallel job with SIGTSTP, which may not stop us. Our clocks must not run meanwhile.
    signal.signal(signal.SIGTSTP, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    if "array" in arguments[1:]:
        from airflow_torchx.runtime.array.element import lead_element

        array, index = os.environ["LSB_JOBID"], os.environ["LSB_JOBINDEX"]
        return lead_element(LsfAllocation, folder, array, int(index), f"{array}[{index}]")
    return lead(LsfAllocation(folder, record.read_plan(folder), os.environ["LSB_JOBID"]))
