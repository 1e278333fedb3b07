"""Compares the members of a sweep: one table of them all, and the curves of its first rows."""

from asyncio import to_thread
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_torchx._compat.auth import Viewer
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.ui.curves import MAX_CURVES, Plot
from airflow_torchx.ui.plots import MAX_PLOTTED
from airflow_torchx.ui.status_cache import StatusCache
from airflow_torchx.ui.sweep_metrics import MAX_MEASURED, add_last_metrics, read_curves
from airflow_torchx.ui.sweep_table import Member, TableQuery, table


async def compare(
    viewer: Viewer,
    dag_id: str,
    by_cluster: Mapping[StatusCache | None, Sequence[Member]],
    query: TableQuery,
    problem: str | None = None,
) -> dict[str, Any]:
    """Return the table, the count of members in each state, and one metric's curves. A cluster may be down."""
    members = sorted((each for group in by_cluster.values() for each in group), key=lambda member: member.index)
    if not await to_thread(viewer.may_read_xcoms, dag_id):
        for member in members:
            member.result = None
    reachable, behind = [], False
    for cache in filter(None, by_cluster):
        try:
            behind |= await cache.run(add_last_metrics, cache.client, by_cluster[cache])
            reachable.append(cache)
        except TorchXError as error:
            problem = str(error)
    page, shown = await to_thread(table, members, query)
    names = list(dict.fromkeys(name for member in members for name in member.metrics))[:MAX_CURVES]
    metric = query.metric if query.metric in names else next(iter(names), None)
    plotted = [member for member in shown if metric in member.metrics][:MAX_PLOTTED]
    curves: dict[int, Plot] = {}
    for cache in reachable:
        found, unread = await cache.run(read_curves, cache.client, plotted, metric)
        curves, behind = curves | found, behind or unread
    return {
        **page,
        "states": Counter(member.state for member in members),
        "metrics": names,
        "metric": metric,
        "curves": [{"index": member.index, **curves[member.index]} for member in plotted if member.index in curves],
        "behind": behind,
        "unmeasured": max(0, sum(member.metrics_file is not None for member in members) - MAX_MEASURED),
        "notice": problem and f"The cluster cannot be reached: {problem.rstrip('.')}. Its jobs may be out of date.",
    }
