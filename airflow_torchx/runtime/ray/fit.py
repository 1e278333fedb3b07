"""Pure functions that decide whether a job's bundles fit a cluster's nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Node(NamedTuple):
    id: str
    host: str
    resources: Mapping[str, float]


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
