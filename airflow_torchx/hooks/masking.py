"""Keeps the values that Airflow masks in its own logs out of a job's logs too."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from airflow_torchx._compat.secrets import is_sensitive_name, masked_parts, shortest_masked
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.runtime import macros

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def with_airflow_secrets(job: JobSpec, cluster: Cluster | None = None) -> JobSpec:
    """Return the job with each value that it contains and that Airflow masks added to its ``secrets``."""
    setup = cluster.options.setup if cluster else None
    texts = [*_texts(job), ("", setup or "")]
    found = {text for name, text in texts if is_sensitive_name(name) and text.lower() != "false"}
    found |= {secret for _, text in texts for secret in masked_parts(text)}
    long_enough = sorted(secret for secret in found if len(secret) >= shortest_masked())
    return replace(job, secrets=(*job.secrets, *long_enough))


def _texts(job: JobSpec) -> Iterator[tuple[str, str]]:
    """Yield each text of the job, with its variable's name if it is the value of one."""
    for role in job.app.roles:
        for name, text in (*role.env.items(), *(("", arg) for arg in (role.entrypoint, *role.args))):
            yield name, macros.unescape(text)
    yield from (("", text) for text in (*job.files.values(), *job.secret_env.values()))
    for item in job.each.items if job.each else ():
        yield "", item
        if "\\" in item:  # JSON has escaped something, which may be part of a secret.
            yield from (("", json.loads(string)) for string in _JSON_STRING.findall(item))
    if job.requirements:
        yield from (("", text) for text in job.requirements.files.values())
