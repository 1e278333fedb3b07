"""Asks for exactly ``memMB``, also where a job gets other CPUs than it asked for.

Slurm has no option for memory per task. ``--mem-per-cpu`` leaves it free to place the replicas, but counts every CPU
that the site adds, through ``DefCpuPerGPU``, whole nodes or both threads of a core. ``--mem`` is exact, but needs a
fixed number of replicas on each host.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from airflow_torchx.backends.slurm.parsing import Placement
from airflow_torchx.backends.slurm.request import Group

_TRIAL_MB_PER_CPU = 100


def fit_to_site(group: Group, try_out: Callable[[Group], Placement | None]) -> Group:
    """Return the group, with a fixed number of replicas per host if it would get other CPUs than it asks for.

    :param try_out: Returns what Slurm would give a job of only that group, or None if it would refuse the job.
    """
    if not group.memory or group.per_host:
        return group
    cpus = group.cpu or 1
    # The real amount may not fit once the site has added CPUs. Some sites refuse a job that names none, or too little.
    placement = try_out(group._replace(memory=cpus * _TRIAL_MB_PER_CPU)) or try_out(group)
    if not placement:
        # --test-only fails while the nodes are down or drained, though the job is queued. DefCpuPerGPU may yet apply.
        return group._replace(memory_by_gpu=bool(group.gpu and not group.cpu))
    if placement.cpus == group.tasks * cpus:
        return group
    counts = {math.ceil(group.tasks / hosts) for hosts in range(placement.hosts, group.tasks + 1)}
    fullest_first = (group._replace(per_host=count) for count in sorted(counts, reverse=True))
    return next(filter(try_out, fullest_first), group)
