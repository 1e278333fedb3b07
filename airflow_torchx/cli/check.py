"""The ``check`` command. It tests what a job needs step by step, so that the first failure is also the cause."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.cli.cluster import get_client
from airflow_torchx.cli.output import plain, print_json
from airflow_torchx.client.checks import check_job_root, check_login, check_scheduler
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.client.native import disk_store_of
from airflow_torchx.exceptions import InvalidJob, TorchXError
from airflow_torchx.models import parsers
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import new_key
from airflow_torchx.models.status import JobStatus, headline
from airflow_torchx.runtime.supervisor import UNREACHABLE
from airflow_torchx.spec import JobParams, build_spec

_NAME = "airflow-check"
_GREETING = "Hello from Airflow"
#: Seconds for which an unreachable cluster is retried.
_OUTAGE_LIMIT = 30
_ACCESS_STEPS = (
    ("login", check_login, "Check the host, port, login, key or password, and the known host key."),
    ("scheduler", check_scheduler, "Check that the scheduler is up, and that this user can reach it there."),
    ("job folder", check_job_root, 'Set cfg["job_root"] to a writable folder that all nodes share.'),
)


class _Report:
    """Collects the steps' results. In the table format, it prints each one at once."""

    def __init__(self, output: str) -> None:
        self.results: list[dict[str, object]] = []
        self._output, self._step = output, ""

    @contextmanager
    def step(self, name: str, remedy: str) -> Iterator[None]:
        """Run a step, which fails if it raises ``TorchXError``. One that adds no result is left out of the report."""
        self._step = name
        try:
            yield
        except TorchXError as error:
            self.add(str(error), remedy)
            raise TorchXError(f"the check failed at its step {name!r}") from None

    def add(self, detail: str, remedy: str | None = None) -> None:
        self.results.append({"step": self._step, "ok": not remedy, "detail": detail, "remedy": remedy})
        if self._output == "table":
            print(f"{'FAILED' if remedy else 'ok':<8}{self._step:<12}{plain(detail)}", flush=True)
            if remedy:
                print(f"{'':<8}{'remedy':<12}{remedy}", flush=True)


def check(args: Namespace) -> None:
    timeout = parsers.parse("--timeout", args.timeout, parsers.seconds)
    nodes = max(parsers.parse("--nodes", args.nodes, parsers.count), 1)
    report = _Report(args.output)
    try:
        client = _check_access(report, args, nodes)
        job, status = _run_job(report, args, client, nodes, timeout)
        _check_outcome(report, job, status, nodes)
    finally:
        if args.output == "json":
            print_json(report.results)


def _check_access(report: _Report, args: Namespace, nodes: int) -> ClusterClient:
    with report.step("connection", "Correct the connection under Admin > Connections, or the options."):
        client = get_client(args, outage_limit=_OUTAGE_LIMIT)
        if not client.cluster.options.time and disk_store_of(client):
            client = get_client(args, outage_limit=_OUTAGE_LIMIT, time="5m")  # Short jobs start sooner.
        if nodes > 1:
            client = client_for(_one_replica_per_host(client.cluster, nodes))
        report.add(f"{client.cluster.scheduler} on {client.cluster.endpoint.remote_host or 'this host'}")
    for name, run_check, remedy in _ACCESS_STEPS:
        with report.step(name, remedy):
            if found := run_check(client):
                report.add(found)
    return client


def _run_job(
    report: _Report, args: Namespace, client: ClusterClient, nodes: int, timeout: float
) -> tuple[Job, JobStatus]:
    with report.step("submission", "Change the connection's cfg or default_resource to suit the site."):
        params = JobParams(entrypoint="/bin/echo", args=[_GREETING], image=args.image, name=_NAME)
        if nodes > 1:
            params = replace(params, num_replicas=nodes)
        submission = client.start(build_spec(params, client.cluster, folder=None, default_name=_NAME), new_key(_NAME))
        job = Job(client, client.handle(submission.app_id))
    try:
        report.add(f"queued as {submission.scheduler_id}, {job.handle}")
        with report.step("start", "Choose a queue with room, ask for less, or give a longer --timeout."):
            with suppress(TimeoutError):
                return job, job.wait(timeout)
            status = job.status()
            why = f" ({status.reason})" if status.reason else ""
            raise TorchXError(f"after {args.timeout} the job is still {status.state.name}{why}")
    except BaseException:
        with suppress(TorchXError):  # The error that led here is the one to report.
            job.cancel()
        raise


def _check_outcome(report: _Report, job: Job, status: JobStatus, nodes: int) -> None:
    with report.step("network", 'Open a port between the nodes, and name it in cfg["leader_port"].'):
        if status.error and UNREACHABLE in status.error["message"]:
            raise TorchXError(headline(status.error))
        if nodes > 1 and not status.error:
            first, *others = (replica["host"] or "a host" for replica in status.replicas)
            report.add(f"{', '.join(others)} reached {first}")
    with report.step("outcome", 'Check cfg["setup"], that nodes have cfg["python"], and see cfg["job_root"].'):
        if status.error:
            raise TorchXError(headline(status.error) + (f" (see {status.job_dir})" if status.job_dir else ""))
        hosts = [replica["host"] for replica in status.replicas if replica["host"]]
        report.add(f"the job succeeded on {hosts[0]}" if hosts else "the job succeeded")
    with report.step("log", 'Check that cfg["job_root"] is the same folder on the login host and the nodes.'):
        if not any(job.logs(regex=_GREETING)):
            raise TorchXError("the job's log lacks the line that it printed")
        report.add("the job's output came back")


def _one_replica_per_host(cluster: Cluster, nodes: int) -> Cluster:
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
