"""The LSF client on the stand-in, with no Airflow in between."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from torchx.specs import AppDef, Resource, Role

from airflow_torchx.backends.lsf.options import LsfOptions
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.native import NativeClient
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import new_key
from airflow_torchx.models.job_spec import JobSpec
from tests.labs import wait_until
from tests.labs.lsf import LsfLab

#: Counts its runs, then lasts until the test releases it.
HOLD = "echo run >> runs; until [ -e released ]; do sleep 0.1; done"


def lsf_client(**cfg):
    options = LsfOptions.parse(cfg)
    return client_for(Cluster("lsf", options, index_root=options.job_root or "~"))


def role(script="true", *args, name="worker", cpu=-1, gpu=0, memory=-1, **fields):
    """A role that runs a shell script. Its ``$`` are doubled, as TorchX asks."""
    words = [word.replace("$", "$$") for word in ("-c", script, "sh", *args)]
    return Role(name, "", entrypoint="sh", args=words, resource=Resource(cpu, gpu, memory), **fields)


def spec(*roles, **fields):
    return JobSpec(AppDef("test", list(roles or [role()])), **fields)


@dataclass
class Submitted:
    lab: LsfLab
    client: NativeClient
    app_id: str
    id: str

    @property
    def queued(self):
        """What LSF holds under the job's name."""
        return self.lab.jobs(self.app_id)

    def status(self):
        return self.client.statuses([self.app_id])[self.app_id]

    def until(self, condition):
        return wait_until(lambda: condition(status := self.status()) and status, "the job's status", interval=0.1)

    def wait(self):
        return self.until(lambda status: status.ended)

    def output(self, replica="worker/0", **options):
        return "".join(self.client.lines(self.app_id, replica, **options))


@dataclass
class Site:
    lab: LsfLab
    python: str
    folder: Path

    def client(self, **cfg):
        return lsf_client(
            **{
                "job_root": str(self.folder / "jobs"),
                "python": self.python,
                "grace_period": 5,
                "outage_limit": 60,
                **cfg,
            }
        )

    def submit(self, *roles, cfg=None, key=None, **fields):
        client = self.client(**(cfg or {}))
        submission = client.start(spec(*roles, workdir=str(self.folder), **fields), key or new_key("test"))
        return Submitted(self.lab, client, submission.app_id, submission.scheduler_id)

    def hold(self, replicas=1, script=HOLD, **options):
        """Submit a job, and wait until all its replicas run."""
        job = self.submit(role(script, num_replicas=replicas), **options)
        wait_until(lambda: self.runs == replicas, "the replicas to start")
        return job

    def by_hand(self, script, *options):
        """Submit a job as someone who does not use the provider would."""
        output = subprocess.run(["bsub", *options], input=script, text=True, capture_output=True, check=True).stdout
        job_id = re.search(r"Job <(\d+)>", output)[1]
        return Submitted(self.lab, self.client(), job_id, job_id)

    def release(self):
        (self.folder / "released").touch()

    @property
    def runs(self):
        return len((self.folder / "runs").read_text().split()) if (self.folder / "runs").exists() else 0
