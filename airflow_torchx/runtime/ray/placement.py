"""Reserving the whole gang in one placement group."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from airflow_torchx.runtime.ray.driver_config import A_TOKEN, Reservation
from airflow_torchx.runtime.ray.fit import Node, avoidable, fit, shortfall

_LOOK_AGAIN = 2


class CannotPlace(Exception):
    """The cluster has no room for the job, or lost a host as the job started."""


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
        request = _keeping_off(avoided, nodes, bundles, apart)
        if group is None or request != terms:  # Nodes came or went: what can be avoided is decided anew.
            if group is not None:
                remove_placement_group(group)
            group = placement_group(strategy=wanted["strategy"], name=name if group is None else "", **request)
            terms = request
        if group.wait(_LOOK_AGAIN):
            return group, avoided
        short = shortfall(bundles, nodes, apart)
        if not short:
            last_fitted = time.monotonic()
            tell("waiting for other jobs to free the cluster's resources")
        elif time.monotonic() - last_fitted < wanted["timeout"]:
            tell(f"{short}; waiting for up to {wanted['timeout']:g} s for it to grow")
        else:
            remedy = 'check its autoscaler and quota, ask for less, or raise cfg["placement_timeout"]'
            raise CannotPlace(f"the cluster did not grow in {wanted['timeout']:g} s: {short}; {remedy}")


def _keeping_off(hosts: list[str], nodes: list[Node], bundles: list[dict[str, float]], apart: bool) -> dict[str, Any]:
    """Return the arguments of ``placement_group`` that place the bundles on any node but these hosts'."""
    if not hosts:
        return {"bundles": bundles}
    if "bundle_label_selector" in inspect.signature(placement_group).parameters:
        # Only what is ruled out is named, so that an autoscaler sees that a new node would do.
        selector = {"ray.io/node-id": f"!in({','.join(sorted(node.id for node in nodes if node.host in hosts))})"}
        return {"bundles": bundles, "bundle_label_selector": [selector] * len(bundles)}
    # Older releases can only tie a bundle to one node.
    chosen = fit(bundles, [node for node in nodes if node.host not in hosts], apart) or []
    return {"bundles": [{**bundle, f"node:{node.address}": A_TOKEN} for bundle, node in zip(bundles, chosen)]}
