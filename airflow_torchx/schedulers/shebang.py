"""The first line of the script that starts a job's leader."""

from __future__ import annotations

from functools import partial

from airflow_torchx.node import clerk
from airflow_torchx.schedulers.batch import BatchAdapter
from airflow_torchx.schedulers.outage import patiently


def shebang_for(adapter: BatchAdapter) -> str:
    """Return a ``#!`` line whose shell hands its whole environment on to the job.

    dash, the usual ``/bin/sh``, drops exported bash functions such as ``module``. ``bash -p`` keeps them, and leaves
    ``BASH_ENV`` for the user's own shell to run. Systems that have no ``/bin/bash``, such as NixOS, get ``/bin/sh``.
    The host that submits the job stands for its nodes.
    """
    ask = partial(adapter.call, clerk.run, ["test", "-x", "/bin/bash"], "", 60, clerk.Environment())
    done = patiently(ask, adapter.cluster.options.outage_limit, first_contact=True)
    return "#!/bin/sh" if done["code"] == 1 else "#!/bin/bash -p"
