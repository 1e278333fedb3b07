"""Reserves all of a job's slots in one placement group, and explains why they do not fit the cluster."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from airflow_torchx.runtime.bad_hosts import to_keep_off
from airflow_torchx.runtime.ray.driver_config import Reservation

_POLL_INTERVAL = 2


class Node(NamedTuple):
    id: str
    host: str
    resources: Mapping[str, float]


class PlacementError(Exception):
    """The cluster has no room for the job, or lost a host as the job started."""


def reserve(wanted: Reservation, name: str, on_wait: Callable[[str], None]) -> tuple[Any, list[str]]:
    """Return the placement group and the hosts that it avoids. Only a cluster that is too small makes it time out."""
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group

    bundles, apart = wanted["bundles"], wanted["strategy"] == "STRICT_SPREAD"
    group, excluded_before, last_fitted = None, None, time.monotonic()
    while True:
        nodes = [Node(n["NodeID"], n["NodeManagerHostname"], n["Resources"]) for n in ray.nodes() if n["Alive"]]
        suspects = to_keep_off(wanted["avoid"], wanted["quarantined"], {node.host for node in nodes})
        avoided = avoidable(suspects, bundles, nodes, apart)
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


def fits(bundles: Sequence[Mapping[str, float]], nodes: Sequence[Node], apart: bool) -> bool:
    """Return whether the bundles fit an idle cluster, when those that the fewest nodes can hold are placed first."""

    def order(bundle: Mapping[str, float]) -> tuple[int, float, float]:
        return sum(_holds(node.resources, bundle) for node in nodes), -bundle.get("GPU", 0), -bundle.get("CPU", 0)

    free = {node.id: node.resources for node in nodes}
    for bundle in sorted(bundles, key=order):
        node = next((node for node, resources in free.items() if _holds(resources, bundle)), None)
        if node is None:
            return False
        free[node] = {} if apart else {name: amount - bundle.get(name, 0) for name, amount in free[node].items()}
    return True


def shortfall(bundles: Sequence[Mapping[str, float]], nodes: Sequence[Node], apart: bool) -> str | None:
    """Return why the bundles would not fit even an idle cluster, or None if they would."""
    if fits(bundles, nodes, apart):
        return None
    for name in dict.fromkeys(name for bundle in bundles for name in bundle):
        asked, had = [each.get(name, 0) for each in bundles], [node.resources.get(name, 0) for node in nodes]
        if sum(asked) > sum(had):
            return f"the job needs {_amount(name, sum(asked))}, and the cluster has {_amount(name, sum(had))}"
        if max(asked) > max(had):
            return f"a replica needs {_amount(name, max(asked))}, and the largest node has {_amount(name, max(had))}"
    if apart:
        return f"the job needs a node for each of its {len(bundles)} replicas, and the cluster has too few that fit"
    return f"the job's {len(bundles)} replicas cannot be packed onto the cluster's {len(nodes)} nodes"


def avoidable(
    hosts: Sequence[str], bundles: Sequence[Mapping[str, float]], nodes: Sequence[Node], apart: bool
) -> list[str]:
    """Return those of ``hosts`` that the job can do without, giving priority to the earlier ones."""
    avoided: list[str] = []
    for host in hosts:
        rest = [node for node in nodes if node.host not in (*avoided, host)]
        if any(node.host == host for node in nodes) and fits(bundles, rest, apart):
            avoided.append(host)
    return avoided


def _holds(free: Mapping[str, float], bundle: Mapping[str, float]) -> bool:
    return all(free.get(name, 0) + 1e-9 >= amount for name, amount in bundle.items())


def _amount(name: str, amount: float) -> str:
    return f"{amount / 2**20:,.0f} MiB of memory" if name == "memory" else f"{amount:g} {name}"
