"""Checks of a cluster that need no job. Each returns what it found, or None if it does not apply, or raises."""

import posixpath
from uuid import uuid4

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.native import disk_store_of
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models.handle import new_key
from airflow_torchx.runtime import remote_ops
from airflow_torchx.runtime.text import last_line

_VERSION_TEST = "import sys; sys.exit(sys.version_info < (3, 8) and 'it is ' + sys.version.split()[0])"


def check_login(client: ClusterClient) -> str | None:
    store = disk_store_of(client)
    if not (store and store.host.transport.remote):
        return None
    return f"{store.host.transport.location} answers; its home is {store.host.call(remote_ops.expand, '~')}"


def check_scheduler(client: ClusterClient) -> str | None:
    if not (app_id := client.app_id_for(new_key("check"))):
        return None
    client.statuses([app_id])
    return f"{client.cluster.scheduler} answers"


def check_job_root(client: ClusterClient) -> str | None:
    if not (store := disk_store_of(client)):
        return None
    root = store.host.call(remote_ops.expand, client.cluster.job_root)
    probe = posixpath.join(root, f"check-{uuid4().hex}")
    try:
        store.host.call(remote_ops.write, {probe: b""})
    except ClusterUnreachable as error:
        raise ClusterUnreachable(f'cfg["job_root"]={root!r} is not a writable folder {error}') from None
    store.host.call(remote_ops.remove, [probe])
    return f"{root} is writable"


def check_python(client: ClusterClient) -> str | None:
    """Run ``cfg["python"]`` on the host that submits, which stands for the nodes."""
    store, python = disk_store_of(client), client.cluster.options.python
    if not (store and python):
        return None
    program = store.host.call(remote_ops.expand, python) if python.startswith("~") else python
    done = store.host.call(remote_ops.run, [program, "-IS", "-c", _VERSION_TEST], "", 60, remote_ops.Environment())
    if done["code"] != 0:
        why = last_line(done["stderr"]) or f"exit code {done['code']}"
        raise InvalidJob(f'cfg["python"]={python!r} is no Python 3.8+ on {store.host.transport.location} ({why})')
    return f"{python} runs"
