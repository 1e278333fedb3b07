"""How these tests submit jobs: below the hook, so that they can set every field of a job."""

from dataclasses import dataclass, field
from pathlib import Path

from torchx.specs import AppDef, Resource, Role

from airflow_torchx.backends.ray.options import RayOptions
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.models.cluster import Cluster, Endpoint
from airflow_torchx.models.handle import Handle, new_key
from airflow_torchx.models.job_spec import JobSpec
from tests.labs import wait_until
from tests.labs.ray import RayLab

PROGRAMS = Path(__file__).with_name("programs")


def scheduler(host, password=None, extra=None, **cfg):
    options = RayOptions.parse({"grace_period": 5, **cfg})
    return client_for(Cluster("ray", options, Endpoint(host, password=password, extra=extra or {})))


def shell(line, *, name="worker", cpu=1, gpu=0, memMB=64, devices=None, image="", **fields):
    size = Resource(cpu=cpu, gpu=gpu, memMB=memMB, devices=devices or {})
    return Role(name, image, entrypoint="bash", args=["-c", line], resource=size, **fields)


def spec(*roles, **fields):
    return JobSpec(AppDef("test", list(roles)), **fields)


def app_id(job):
    return Handle.parse(job.handle).app_id


def wait_for_line(job, text, replica=0):
    wait_until(lambda: any(text in line for line in job.logs(replica=replica)), repr(text), timeout=300, interval=0.5)


def events(status):
    return "\n".join(event["text"] for event in status.events)


def recorded(client):
    """Return a list that gains each of the backend's responses from now on."""
    responses = []
    client.store.dashboard._http.event_hooks["response"].append(responses.append)
    return responses


@dataclass
class Ray:
    lab: RayLab
    jobs: list = field(default_factory=list)

    def client(self, **cfg):
        """A new one each time, which remembers nothing, like another process."""
        return scheduler(self.lab.url, self.lab.token, **cfg)

    def submit(self, *roles, cfg=None, key=None, **fields):
        client = self.client(**(cfg or {}))
        submission = client.start(spec(*roles, **fields), key or new_key("test"))
        self.jobs.append(Job(client, client.handle(submission.app_id)))
        return self.jobs[-1]

    def run(self, *roles, **options):
        return self.submit(*roles, **options).wait(timeout=300)
