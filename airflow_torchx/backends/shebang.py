"""Chooses the first line of the script that starts a job's leader."""

from __future__ import annotations

from functools import partial

from airflow_torchx.backends.outage import retry_during_outage
from airflow_torchx.backends.submit_host import SubmitHost
from airflow_torchx.runtime import remote_ops


def shebang_for(host: SubmitHost) -> str:
    """Return a ``#!`` line whose shell hands its whole environment on to the job.

    dash, the usual ``/bin/sh``, drops exported bash functions such as ``module``. ``bash -p`` keeps them, and leaves
    ``BASH_ENV`` for the user's own shell to run. Systems that have no ``/bin/bash``, such as NixOS, get ``/bin/sh``.
    The host that submits the job stands for its nodes.
    """
    ask = partial(host.call, remote_ops.run, ["test", "-x", "/bin/bash"], "", 60, remote_ops.Environment())
    done = retry_during_outage(ask, host.cluster.options.outage_limit, first_contact=True)
    return "#!/bin/sh" if done["code"] == 1 else "#!/bin/bash -p"
