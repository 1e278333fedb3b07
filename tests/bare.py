"""Jobs driven through a backend alone, for tests of the layers below Airflow."""

from textwrap import dedent

from torchx.specs import AppDef, AppState, Resource, Role

from airflow_torchx.backends import scheduler_client_type
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import new_key
from airflow_torchx.models.job_spec import RESTART_POLICY, JobSpec
from airflow_torchx.runtime.macros import escape
from tests.labs import wait_until


def cluster(scheduler, **cfg):
    return Cluster(scheduler, scheduler_client_type(scheduler).options_type.parse(cfg))


def client(scheduler, **cfg):
    return client_for(cluster(scheduler, **cfg))


def role(entrypoint, *args, name="worker", replicas=1, cpu=-1, gpu=-1, memMB=-1, policy=None, **more):
    return Role(
        name=name,
        image="",
        entrypoint=entrypoint,
        args=[escape(str(arg)) for arg in args],
        num_replicas=replicas,
        resource=Resource(cpu=cpu, gpu=gpu, memMB=memMB),
        metadata={RESTART_POLICY: policy} if policy else {},
        **more,
    )


def shell(script, **more):
    return role("bash", "-c", dedent(script), **more)


def saving(seconds):
    """A trainer that takes this long over SIGTERM. Its child may be signalled first, which must not end it."""
    return shell(f"trap 'sleep {seconds}; echo saved; exit 0' TERM; echo ready; while :; do sleep 600 & wait; done")


def python(source, **more):
    return role("python", "-c", dedent(source), **more)


def spec(*roles, **more):
    return JobSpec(AppDef("test", list(roles)), **more)


def submit(client, *roles, key=None, **more):
    submission = client.start(spec(*roles, **more), key or new_key("test"))
    return Job(client, client.handle(submission.app_id))


def finish(client, *roles, **more):
    """Run a job to its end, and return it with its last status."""
    job = submit(client, *roles, **more)
    return job, job.wait(180)


def wait_for_line(job, text, *, role=None, replica=0, times=1):
    wait_until(lambda: sum(text in line for line in job.logs(role, replica)) >= times, f"{text!r} in the log")


def wait_for_state(job, state):
    wait_until(lambda: job.status().state == AppState[state], f"the job to be {state}")
    return job.status()
