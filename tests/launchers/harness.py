"""Jobs from a task's arguments, without Airflow."""

import os
import sys
from pathlib import Path

from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.models.handle import new_key
from airflow_torchx.spec import ConnectionFields, JobParams, build_spec, resolve_cluster

HERE = Path(__file__).parent
LOCAL = {"extra": {"scheduler": "local"}}
HOSTILE = [
    "two words",
    "$(touch made)",
    "`touch made`",
    "$$ ${local_rank} $HOME",
    "'\"\\",
    "a\nb",
    "",
    "--n",
    "--",
    "é",
]
#: For a cluster whose own PATH has no torch.
OUR_PYTHON = f"export PATH={os.path.dirname(sys.executable)}:$PATH"


def cluster_of(connection, cfg=None):
    fields = {key: connection.get(key) for key in ("host", "port", "login", "password", "schema", "extra")}
    return resolve_cluster(ConnectionFields("test", **fields), cfg={"grace_period": 10, **(cfg or {})})


def build(connection=LOCAL, cfg=None, folder=HERE, **params):
    return build_spec(JobParams(**params), cluster_of(connection, cfg), folder=folder, default_name="test")


def submit(connection=LOCAL, cfg=None, **params):
    client = client_for(cluster_of(connection, cfg))
    return Job(client, client.handle(client.start(build(connection, cfg, **params), new_key("test")).app_id))


def outcome(job, expected="SUCCEEDED"):
    """Wait for the job, and return what its task would push, with the whole log."""
    pushed = job.wait(600).to_dict()
    pushed["log"] = "\n".join(line for each in pushed["replicas"] for line in job.logs(each["role"], each["replica"]))
    assert pushed["state"] == expected, f"{pushed['error']}\n{pushed['log']}"
    return pushed


def run(connection=LOCAL, cfg=None, expected="SUCCEEDED", **params):
    return outcome(submit(connection, cfg, **params), expected)


def command(job):
    (role,) = job.app.roles
    return [role.entrypoint, *role.args]
