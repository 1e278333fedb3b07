"""A real Slurm cluster on this machine; slurm.sh says how it is built."""

from __future__ import annotations

import getpass
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest

from tests.labs import LABS, PREFIX, free_port, run, search_path, state_dir, wait_until

SCRIPT = LABS / "slurm.sh"
#: Where `make labs` unpacks each Slurm. 22.05 is the machine's own.
VERSIONS = {"22.05": "", "24.11": f"{PREFIX}/slurm-trixie", "newest": f"{PREFIX}/slurm-sid"}
DEFAULT_VERSION = os.environ.get("LAB_SLURM", "24.11")


@dataclass(frozen=True)
class SlurmLab:
    """Nodes n1, n2..., each with 64 CPUs, 256 GB and 8 pretend GPUs; partitions main, scavenge and urgent."""

    state: Path
    ssh_port: int

    @property
    def bin(self) -> Path:
        return self.state / "bin"

    @property
    def env(self) -> dict[str, str]:
        """What a process needs to use this cluster's commands."""
        return {"PATH": search_path(self.bin)}

    @property
    def connection(self) -> dict[str, Any]:
        """The Airflow connection for a worker that has `env`."""
        return {"conn_type": "torchx", "extra": {"scheduler": "slurm"}}

    @property
    def ssh_connection(self) -> dict[str, Any]:
        """The Airflow connection through the login node, whose home the worker cannot see."""
        keys = {"key_file": str(self.state / "ssh/user_key"), "known_hosts": str(self.state / "ssh/known_hosts")}
        login = {"host": "127.0.0.1", "port": self.ssh_port, "login": getpass.getuser()}
        return {"conn_type": "torchx", **login, "extra": {"scheduler": "slurm", **keys}}

    @property
    def jobs(self) -> Path:
        """The folder to use as `job_root` in a lab that has `cache_s` or `disk_mb`."""
        return self.state / "jobs"

    def inside(self, *command: object, check: bool = True) -> str:
        """Run a command on the cluster's head, which sees `jobs` with no cache."""
        return run(self.state / "inside", *command, check=check)

    def outside(self, path: str | Path) -> Path:
        """Where a test can read a file that is under the login's home."""
        return self.state / "disk" / Path(path).relative_to(self.state / "home")

    @contextmanager
    def activated(self) -> Iterator[SlurmLab]:
        """Put this cluster's commands on PATH."""
        with patch.dict(os.environ, self.env):
            yield self

    def run(self, tool: str, *args: object, check: bool = True) -> str:
        """Run a Slurm command, neither recorded nor wrapped, and return its output."""
        return run(self.state / "real" / tool, *args, check=check).strip()

    def ssh(self, *command: object) -> str:
        return run("ssh", "-F", self.state / "ssh/config", "login", shlex.join(map(str, command)))

    def queue(self, *options: str, fields: str = "%i") -> list[str]:
        """One line for each job that has not ended; with "--states=all", for each that the controller remembers."""
        return self.run("squeue", "--noheader", f"--format={fields}", *options).splitlines()

    def restart_soon(self, job_id: str, *settings: str) -> None:
        """Let a requeued job start once it is pending, which Slurm would put off for two minutes."""
        wait_until(lambda: self.queue(f"--jobs={job_id}", fields="%T") == ["PENDING"], "the requeue")
        # A node refuses a job that starts within the second in which its credential was revoked.
        self.run("scontrol", "update", f"JobId={job_id}", "StartTime=now+3", *settings)

    def cancel_all(self) -> None:
        self.run("scancel", f"--user={getpass.getuser()}")
        wait_until(lambda: not self.queue(), "an empty queue")

    def stop(self, part: str) -> None:
        """Take down "controller", "accounting", "login" (with its open connections) or a node (with its jobs)."""
        run(SCRIPT, "stop", self.state, part)

    def start(self, part: str) -> None:
        run(SCRIPT, "start", self.state, part)

    @contextmanager
    def stopped(self, part: str) -> Iterator[None]:
        self.stop(part)
        try:
            yield
        finally:
            self.start(part)

    @contextmanager
    def unplugged(self, node: str) -> Iterator[None]:
        """Cut the link of a node, which runs on. The lab needs `network=True`."""
        run(SCRIPT, "cut", self.state, node)
        try:
            yield
        finally:
            run(SCRIPT, "mend", self.state, node)

    @contextmanager
    def disk_full(self) -> Iterator[None]:
        """Take all the room that is left in `jobs`. The lab needs `disk_mb`."""
        filler = self.jobs / "filler"
        self.inside("dd", "if=/dev/zero", f"of={filler}", "bs=4k", check=False)
        try:
            yield
        finally:
            self.inside("rm", "-f", filler)

    @contextmanager
    def recording(self) -> Iterator[list[str]]:
        """Give a list that, after the block, holds each Slurm command line run in it from outside a job."""
        journal = self.state / "calls"
        start = journal.stat().st_size
        calls: list[str] = []
        yield calls
        calls += journal.read_bytes()[start:].decode(errors="replace").split("\0")[:-1]

    @contextmanager
    def wrapped(self, tool: str, script: str) -> Iterator[None]:
        """Run a shell script in place of a command, here and on the login node. It may call `"$REAL" "$@"`."""
        wrapper = self.state / "wrap" / tool
        wrapper.with_suffix(".new").write_text(script)
        wrapper.with_suffix(".new").rename(wrapper)
        try:
            yield
        finally:
            wrapper.unlink(missing_ok=True)


@contextmanager
def start_slurm(
    *,
    nodes: int = 3,
    accounting: bool = True,
    ssh: bool = False,
    conf: str = "",
    version: str = DEFAULT_VERSION,
    network: bool = False,
    cache_s: int | None = None,
    disk_mb: int | None = None,
) -> Iterator[SlurmLab]:
    """Start a cluster of one's own. `conf` is appended to slurm.conf, and slurm.sh explains the other options."""
    options = {
        "NODES": str(nodes),
        "ACCOUNTING": str(int(accounting)),
        "SSH": str(int(ssh)),
        "EXTRA_CONF": conf,
        "SLURM_ROOT": VERSIONS[version],
        "NETWORK": str(int(network)),
        "CACHE_S": str(cache_s or ""),
        "DISK_MB": str(disk_mb or ""),
    }
    with state_dir("slurm", SCRIPT) as state:
        lab = SlurmLab(state, free_port())
        up = "env", "--default-signal=HUP", SCRIPT, "up", state, lab.ssh_port  # Under nohup, jobs would ignore it.
        # Another lab's commands must not be taken for the real ones.
        run(*up, env={**options, "PATH": f"/usr/local/bin:{os.defpath}"})
        yield lab


@pytest.fixture(scope="session")
def slurm_lab() -> Iterator[SlurmLab]:
    """The shared cluster: three nodes, accounting and a login node. Leave it as you found it."""
    with start_slurm(ssh=True) as lab:
        yield lab


@pytest.fixture
def slurm(slurm_lab: SlurmLab, monkeypatch: pytest.MonkeyPatch) -> SlurmLab:
    """The shared cluster, with its commands on PATH for one test."""
    monkeypatch.setenv("PATH", slurm_lab.env["PATH"])
    return slurm_lab
