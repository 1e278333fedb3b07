"""Two real Slurm clusters in one federation. They share the first one's network, disk and slurmdbd."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from tests.labs import wait_until
from tests.labs.slurm import DEFAULT_VERSION, VERSIONS, SlurmLab, start_slurm

# The lab's commands always read one path, so the sibling's daemons and jobs see their own slurm.conf there.
_DAEMONS = 'mount --bind "$1" "$SLURM_CONF"; slurmctld -D & slurmd -D -c -N s1 -d "$(command -v slurmstepd)" & wait'


@contextmanager
def start_federation(conf: str = "") -> Iterator[SlurmLab]:
    """Start the cluster "lab", with the node n1, and its sibling, with s1. The commands are those of "lab"."""
    with start_slurm(nodes=1, conf=conf) as lab:
        sibling_conf = lab.state / "etc/sibling.conf"
        sibling_conf.write_text(_for_sibling((lab.state / "etc/slurm.conf").read_text()))
        for folder in ("sibling", "s1"):
            (lab.state / "spool" / folder).mkdir()
        # Ending the first process of a pid namespace ends both daemons and their jobs.
        namespaces = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
        command = [lab.state / "inside", *namespaces, "bash", "-c", _DAEMONS, "bash", sibling_conf]
        env = {"PATH": f"{VERSIONS[DEFAULT_VERSION]}/bin:/usr/sbin:{os.defpath}"}
        with (lab.state / "log/sibling.log").open("w") as log:
            daemons = subprocess.Popen(["setpriv", "--pdeathsig=KILL", *command], env=env, stdout=log, stderr=log)
        try:
            wait_until(lambda: "idle" in lab.run("sinfo", "--clusters=sibling", check=False), "the sibling's node")
            lab.run("sacctmgr", "--immediate", "add", "federation", "both", "clusters=lab,sibling")
            wait_until(lambda: "Yes/Yes Synced:Yes" in lab.run("scontrol", "show", "federation"), "the federation")
            yield lab
        finally:
            daemons.kill()
            daemons.wait()


def _for_sibling(conf: str) -> str:
    changes = {
        "ClusterName=lab": "ClusterName=sibling",
        "SlurmctldPort=26801": "SlurmctldPort=26901",
        "spool/head": "spool/sibling",
        "slurmctld.pid": "sibling.pid",
        "NodeName=n1 Port=26811": "NodeName=s1 NodeAddr=127.0.0.1 Port=26911",
    }
    for old, new in changes.items():
        assert old in conf
        conf = conf.replace(old, new)
    return conf
