"""Reserving the whole gang in one placement group."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from airflow_torchx.schedulers.ray.on_node_fit import Node, avoidable, fit, shortfall
from airflow_torchx.schedulers.ray.on_node_parcel import A_TOKEN, Reservation

_LOOK_AGAIN = 2


class CannotPlace(Exception):
    pass


def live_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["NodeManagerHostname"], node["NodeManagerAddress"], node["Resources"])
        for node in ray.nodes()
        if node["Alive"]
    ]


def reserve(wanted: Reservation, name: str, tell: Callable[[str], None]) -> tuple[PlacementGroup, list[str]]:
    """Wait for the group: without end on a busy cluster. Return it, and the hosts that it keeps off."""
    bundles, apart = wanted["bundles"], wanted["strategy"] == "STRICT_SPREAD"
    group, terms, last_fitted = None, None, time.monotonic()
    while True:
        nodes = live_nodes()
        avoided = avoidable(wanted["avoid"], bundles, nodes, apart)
        allowed = [node for node in nodes if node.host not in avoided] if avoided else None
        if group is None or allowed != terms:  # Nodes came or went: what can be avoided is decided anew.
            if group is not None:
                remove_placement_group(group)
            group, terms = _request(wanted, name if group is None else "", allowed), allowed
        if group.wait(_LOOK_AGAIN):
            return group, avoided
        short = shortfall(bundles, nodes, apart)
        if not short:
            last_fitted = time.monotonic()
            tell("waiting for other jobs to free the cluster's resources")
        elif time.monotonic() - last_fitted < wanted["timeout"]:
            tell(f"{short}; waiting for up to {wanted['timeout']:g} s for it to grow")
        else:
            raise CannotPlace(f'{short}; ask for less, or raise cfg["placement_timeout"] from {wanted["timeout"]:g} s')


def _request(wanted: Reservation, name: str, allowed: list[Node] | None) -> PlacementGroup:
    bundles, strategy = wanted["bundles"], wanted["strategy"]
    if allowed and "bundle_label_selector" in inspect.signature(placement_group).parameters:
        selector = {"ray.io/node-id": f"in({','.join(node.id for node in allowed)})"}
        return placement_group(bundles, strategy, name, bundle_label_selector=[selector] * len(bundles))
    if allowed:  # Older releases can only tie a bundle to one node.
        chosen = fit(bundles, allowed, strategy == "STRICT_SPREAD") or []
        bundles = [{**bundle, f"node:{node.address}": A_TOKEN} for bundle, node in zip(bundles, chosen)]
    return placement_group(bundles, strategy, name)
