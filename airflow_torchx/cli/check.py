"""``check``: each thing that a job needs, in turn, so that the first fault is also the cause."""

from __future__ import annotations

import posixpath
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from uuid import uuid4

from airflow_torchx.backends.client import ClusterClient
from airflow_torchx.cli.common import backend_of, plain, print_json
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.client.native import disk_store_of
from airflow_torchx.exceptions import InvalidJob, TorchXError
from airflow_torchx.models import typed
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import new_key
from airflow_torchx.models.status import headline
from airflow_torchx.runtime import remote_ops
from airflow_torchx.runtime.supervisor import UNREACHABLE
from airflow_torchx.spec import JobParams, build_job

_NAME = "airflow-check"
_GREETING = "Hello from Airflow"
#: Seconds for which a cluster that does not answer is tried again.
_PATIENCE = 30


class _Step(NamedTuple):
    name: str
    #: Returns what it found, or None if this cluster has no such step; raises ``TorchXError`` at a fault.
    run: Callable[[], str | None]
    remedy: str


def check(args: Namespace) -> None:
    report: list[dict[str, object]] = []
    trial = _Trial(args)
    try:
        for step in trial.steps():
            try:
                found = step.run()
            except TorchXError as fault:
                _note(report, args, step.name, str(fault), step.remedy)
                raise TorchXError(f"the check failed at its step {step.name!r}") from None
            if found:
                _note(report, args, step.name, found)
    finally:
        trial.clean_up()
        if args.output == "json":
            print_json(report)


def _note(report: list[dict[str, object]], args: Namespace, step: str, found: str, remedy: str | None = None) -> None:
    report.append({"step": step, "ok": not remedy, "detail": found, "remedy": remedy})
    if args.output == "table":
        print(f"{'FAILED' if remedy else 'ok':<8}{step:<12}{plain(found)}", flush=True)
        if remedy:
            print(f"{'':<8}{'remedy':<12}{remedy}", flush=True)


def _spread(cluster: Cluster, nodes: int) -> Cluster:
    """Return the cluster with the options that give each replica a host of its own."""
    one_per_node = (f"--nodes={nodes}", "--ntasks-per-node=1")
    changes: dict[str, dict[str, object]] = {
        "slurm": {"sbatch_args": (*getattr(cluster.options, "sbatch_args", ()), *one_per_node)},
        "lsf": {"replicas_per_host": 1},
        "ray": {"exclusive": True},
    }
    if cluster.scheduler not in changes:
        raise InvalidJob(f"--nodes={nodes} works on {', '.join(changes)}, not on {cluster.scheduler}; leave it out")
    return replace(cluster, options=cluster.options.model_copy(update=changes[cluster.scheduler]))


class _Trial:
    _client: ClusterClient
    _job: Job

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._timeout = typed.parse("--timeout", args.timeout, typed.seconds)
        self._nodes = max(typed.parse("--nodes", args.nodes, typed.count), 1)
        self._unfinished: Job | None = None

    def steps(self) -> list[_Step]:
        return [
            _Step("connection", self._connect, "Correct the connection under Admin > Connections, or the options."),
            _Step("login", self._log_in, "Check the host, port, login, key or password, and the known host key."),
            _Step("scheduler", self._ask, "Check that the scheduler is up, and that this user can reach it there."),
            _Step("job folder", self._write, 'Set cfg["job_root"] to a writable folder that all nodes share.'),
            _Step("submission", self._submit, "Change the connection's cfg or default_resource to suit the site."),
            _Step("start", self._wait, "Choose a queue with room, ask for less, or give a longer --timeout."),
            _Step("network", self._meet, 'Open a port between the nodes, and name it in cfg["leader_port"].'),
            _Step(
                "outcome", self._judge, 'Check cfg["setup"], that nodes have cfg["python"], and see cfg["job_root"].'
            ),
            _Step("log", self._read, 'Check that cfg["job_root"] is the same folder on the login host and the nodes.'),
        ]

    def clean_up(self) -> None:
        if self._unfinished:
            with suppress(TorchXError):  # The fault that led here is the one to report.
                self._unfinished.cancel()

    def _connect(self) -> str:
        self._client = backend_of(self._args, outage_limit=_PATIENCE)
        if not self._client.cluster.options.time and disk_store_of(self._client):
            self._client = backend_of(self._args, outage_limit=_PATIENCE, time="5m")  # Short jobs start sooner.
        if self._nodes > 1:
            self._client = client_for(_spread(self._client.cluster, self._nodes))
        cluster = self._client.cluster
        return f"{cluster.scheduler} on {cluster.endpoint.place or 'this host'}"

    def _log_in(self) -> str | None:
        store = disk_store_of(self._client)
        if not (store and store.host.transport.remote):
            return None
        return f"{store.host.transport.location} answers; its home is {store.host.call(remote_ops.expand, '~')}"

    def _ask(self) -> str | None:
        app_id = self._client.app_id_for(new_key(_NAME))
        if not app_id:
            return None
        self._client.statuses([app_id])
        return f"{self._client.cluster.scheduler} answers"

    def _write(self) -> str | None:
        store = disk_store_of(self._client)
        if not store:
            return None
        root = store.host.call(remote_ops.expand, self._client.cluster.job_root)
        probe = posixpath.join(root, f"check-{uuid4().hex}")
        store.host.call(remote_ops.write, {probe: b""})
        store.host.call(remote_ops.remove, [probe])
        return f"{root} is writable"

    def _submit(self) -> str:
        params = JobParams(entrypoint="/bin/echo", args=[_GREETING], image=self._args.image, name=_NAME)
        if self._nodes > 1:
            params = replace(params, num_replicas=self._nodes)
        job = build_job(params, self._client.cluster, folder=None, default_name=_NAME)
        submission = self._client.start(job, new_key(_NAME))
        self._job = self._unfinished = Job(self._client, self._client.handle(submission.app_id))
        return f"queued as {submission.scheduler_id}, {self._job.handle}"

    def _wait(self) -> None:
        try:
            self._ending = self._job.wait(self._timeout)
        except TimeoutError:
            status = self._job.status()
            why = f" ({status.reason})" if status.reason else ""
            raise TorchXError(f"after {self._args.timeout} the job is still {status.state.name}{why}") from None
        self._unfinished = None

    def _meet(self) -> str | None:
        error = self._ending.error
        if error and UNREACHABLE in error["message"]:
            raise TorchXError(headline(error))
        if error or self._nodes == 1:
            return None
        first, *others = (replica["host"] or "a host" for replica in self._ending.replicas)
        return f"{', '.join(others)} reached {first}"

    def _judge(self) -> str:
        status = self._ending
        if status.error:
            raise TorchXError(headline(status.error) + (f" (see {status.job_dir})" if status.job_dir else ""))
        hosts = [replica["host"] for replica in status.replicas if replica["host"]]
        return f"the job succeeded on {hosts[0]}" if hosts else "the job succeeded"

    def _read(self) -> str:
        if not any(self._job.logs(regex=_GREETING)):
            raise TorchXError("the job's log lacks the line that it printed")
        return "the job's output came back"
