"""The host that runs a scheduler's commands and sees its shared disk: the worker itself, or a login node."""

from collections.abc import Callable
from functools import cached_property, partial

from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.exceptions import ClusterUnreachable, DiskFull
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.runtime import atomic_files, remote_ops
from airflow_torchx.transport import transport_for
from airflow_torchx.transport.base import P, R, Transport


class SubmitHost:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    @cached_property
    def transport(self) -> Transport:
        return transport_for(self.cluster)

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a function of the runtime on this host. A full disk is ``DiskFull``; its other faults are outages."""
        try:
            return self.transport.call(function, *args, **kwargs)
        except OSError as error:
            if error.errno in atomic_files.FULL:
                where = f"{self.cluster.job_root} on {self.transport.location}"
                remedy = 'free some with `airflow torchx gc`, or name another cfg["job_root"]'
                raise DiskFull(f"There is no room in {where} ({error}); {remedy}") from error
            raise ClusterUnreachable(f"on {self.transport.location}: {error}") from error

    def expand(self, path: str) -> str:
        """Return a path as an absolute one on this host, waiting out an outage."""
        expand = partial(self.call, remote_ops.expand, path)
        return retry_during_outage(expand, self.cluster.options.outage_limit, first_contact=True)

    @cached_property
    def shebang(self) -> str:
        """A ``#!`` line whose shell hands its whole environment on to the job.

        dash, the usual ``/bin/sh``, drops exported bash functions such as ``module``. ``bash -p`` keeps them, and
        leaves ``BASH_ENV`` for the user's own shell to run. Systems that have no ``/bin/bash``, such as NixOS, get
        ``/bin/sh``. This host stands for the job's nodes.
        """
        ask = partial(self.call, remote_ops.run, ["test", "-x", "/bin/bash"], "", 60, remote_ops.Environment())
        done = retry_during_outage(ask, self.cluster.options.outage_limit, first_contact=True)
        return "#!/bin/sh" if done["code"] == 1 else "#!/bin/bash -p"
