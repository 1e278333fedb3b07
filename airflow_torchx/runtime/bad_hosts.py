"""Which failed hosts a job keeps off. On Ray only the job's driver knows the cluster's hosts, so this ships with it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

#: The quarantine holds one host in so many at most, and one on a smaller cluster.
_ONE_IN = 10


def to_keep_off(own: Sequence[str], quarantined: Sequence[str], cluster: Collection[str]) -> list[str]:
    """Return the hosts that failed the job's own task, then those of ``cluster`` that the quarantine may hold."""
    held = [host for host in quarantined if host in cluster][: max(len(cluster) // _ONE_IN, 1)]
    return list(dict.fromkeys([*own, *held]))
