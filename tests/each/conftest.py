from dataclasses import replace
from textwrap import dedent

import pytest

from airflow_torchx.client.job import Job
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.models.handle import new_key
from airflow_torchx.spec import JobParams, build_spec


@pytest.fixture
def hook(tmp_path):
    return TorchXHook(scheduler="local", cfg={"job_root": str(tmp_path / "root"), "grace_period": 30})


@pytest.fixture
def sweep(hook, tmp_path):
    """Submit a shell script that starts in the test's folder. The test's jobs share a lineage, as a task's do."""
    lineage, jobs = new_key("sweep"), []

    def submit(script, *args, hook=hook, **params):
        given = JobParams(entrypoint="bash", args=["-c", dedent(script), "-", *args], workdir=str(tmp_path), **params)
        spec = build_spec(given, hook.cluster, folder=None, default_name="sweep")
        submission = hook.client.start(replace(spec, lineage=lineage), new_key("sweep"))
        jobs.append(Job(hook.client, hook.client.handle(submission.app_id)))
        return jobs[-1]

    yield submit
    for job in jobs:
        job.cancel()
