"""What Slurm over SSH costs on the wire, counted by a relay between the worker and the login node.

Each job logs 8 KB between two polls. Slurm's listing and the requests add a fixed amount for each job.
"""

from __future__ import annotations

import logging
import random
import tempfile
from dataclasses import replace
from pathlib import Path

from torchx.specs import AppState

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.watcher import Watch, poll
from airflow_torchx.models.cluster import Endpoint
from airflow_torchx.models.handle import new_key
from airflow_torchx.models.workspace import snapshot
from airflow_torchx.runtime.record import JobFolder
from benchmarks.table import Row
from tests.bare import cluster, role, spec
from tests.labs import wait_until
from tests.labs.slurm import SlurmLab, start_slurm
from tests.labs.sshd import Relay

#: Each of the lab's nodes has 64 CPUs.
NODES = 4


def through(relay: Relay, lab: SlurmLab, **cfg: object) -> ClusterClient:
    keys = {name: lab.ssh_connection["extra"][name] for name in ("key_file", "known_hosts")}
    known = Path(keys["known_hosts"]).read_text().split(maxsplit=1)[1]
    endpoint = Endpoint("127.0.0.1", relay.port, lab.ssh_connection["login"], extra={**keys, "host_key": known})
    return client_for(replace(cluster("slurm", **cfg), endpoint=endpoint))


def poll_costs(lab: SlurmLab, count: int) -> tuple[int, float]:
    """Return the round trips of a poll of running jobs, and its bytes for each byte that they had newly logged."""
    with Relay(lab.ssh_port) as relay:
        client = through(relay, lab)
        job = spec(role("sleep", 3600, cpu=1, memMB=100))
        watches = [Watch(client.start(job, new_key("bench")).app_id) for _ in range(count)]
        try:

            def running() -> list[str] | None:
                statuses = [update.status for update in poll(client, watches)]
                states = {each["state"] for status in statuses for each in status.replicas or [{"state": None}]}
                return [status.job_dir for status in statuses] if states == {AppState.RUNNING.name} else None

            logs = [
                JobFolder(path).stream("worker/0", "combined") for path in wait_until(running, timeout=900, interval=1)
            ]
            rounds = [_round(client, watches, [lab.outside(path) for path in logs], relay) for _ in range(5)]
        finally:
            for watch in watches:
                client.stop(watch.app_id)
    return sorted(rounds)[len(rounds) // 2]  # The median, as a keep-alive may fall into one.


def _round(client: ClusterClient, watches: list[Watch], logs: list[Path], relay: Relay) -> tuple[int, float]:
    lines = [f"step {step} {random.randbytes(35).hex()}" for step in range(100)]
    written = 0
    for log in logs:
        with log.open("a") as file:
            written += file.write("\n".join(lines) + "\n")
    trips, carried = relay.round_trips, relay.sent + relay.received
    for update in poll(client, watches):
        assert [line.partition(" ")[2] for line in update.lines if line.startswith("[")] == lines
    return relay.round_trips - trips, (relay.sent + relay.received - carried) / written


def workspace_costs(lab: SlurmLab, files: int = 2000) -> tuple[int, int, int]:
    """Return the bytes of a workspace's files, and the bytes sent to submit it a first and a second time."""
    with Relay(lab.ssh_port) as relay, tempfile.TemporaryDirectory() as folder:
        size = sum(Path(folder, f"file{number}").write_bytes(random.randbytes(1000)) for number in range(files))
        sent = []
        for _ in range(2):
            client = through(relay, lab, sbatch_args=["--begin=now+1days"])
            client.manifests()  # The login is not the workspace's cost.
            before = relay.sent
            submission = client.start(spec(role("true"), workspace=snapshot(Path(folder))), new_key("bench"))
            sent.append(relay.sent - before)
            client.stop(submission.app_id)
    return size, *sent


def measure() -> list[Row]:
    logging.disable(logging.INFO)
    with start_slurm(nodes=NODES, ssh=True) as lab:
        size, first, second = workspace_costs(lab)
        trips, ratio = poll_costs(lab, 200)
    return [
        Row("Round trips to poll 200 running jobs over SSH, with new logs", str(trips), "at most 3", trips <= 3),
        Row(
            "Bytes on the wire in that poll, per byte logged, at 8 KB a job",
            f"{ratio:.3f}x",
            "at most 1.1x",
            ratio <= 1.1,
        ),
        Row(
            f"Bytes sent to submit an unchanged workspace of 2,000 files ({size / 1e6:.0f} MB) again",
            f"{second:,} (the first time, {first:,})",
            "no file content",
            second < size / 100,
        ),
    ]
