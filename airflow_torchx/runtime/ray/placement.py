"""Reserves all of a job's slots in one placement group."""

from __future__ import annotations

import time
from collections.abc import Callable

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from airflow_torchx.runtime.ray.driver_config import Reservation
from airflow_torchx.runtime.ray.fit import Node, avoidable, shortfall

_POLL_INTERVAL = 2


class PlacementError(Exception):
    """The cluster has no room for the job, or lost a host as the job started."""


def reserve(wanted: Reservation, name: str, on_wait: Callable[[str], None]) -> tuple[PlacementGroup, list[str]]:
    """Return the placement group and the hosts that it avoids. Only a cluster that is too small makes it time out."""
    bundles, apart = wanted["bundles"], wanted["strategy"] == "STRICT_SPREAD"
    group, excluded_before, last_fitted = None, None, time.monotonic()
    while True:
        nodes = [Node(n["NodeID"], n["NodeManagerHostname"], n["Resources"]) for n in ray.nodes() if n["Alive"]]
        avoided = avoidable(wanted["avoid"], bundles, nodes, apart)
        excluded = ",".join(sorted(node.id for node in nodes if node.host in avoided))
        if group is None or excluded != excluded_before:  # Nodes came or went, which changes what can be avoided.
            if group is not None:
                remove_placement_group(group)
            # Only the excluded nodes are named, so that an autoscaler sees that a new node would do.
            selectors = [{"ray.io/node-id": f"!in({excluded})"}] * len(bundles) if excluded else None
            group = placement_group(bundles, wanted["strategy"], "" if group else name, bundle_label_selector=selectors)
            excluded_before = excluded
        if group.wait(_POLL_INTERVAL):
            return group, avoided
        short = shortfall(bundles, nodes, apart)
        if not short:
            last_fitted = time.monotonic()
            on_wait("waiting for other jobs to free the cluster's resources")
        elif time.monotonic() - last_fitted < wanted["timeout"]:
            on_wait(f"{short}; waiting for up to {wanted['timeout']:g} s for it to grow")
        else:
            remedy = 'check its autoscaler and quota, ask for less, or raise cfg["placement_timeout"]'
            raise PlacementError(f"the cluster did not grow in {wanted['timeout']:g} s: {short}; {remedy}")
