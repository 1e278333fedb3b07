"""The items of a job with ``each``, or the elements of an array, as the members of a sweep."""

import threading

from cachetools import LRUCache, cached

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.items import Item, ItemTable
from airflow_torchx.models.status import JobStatus
from airflow_torchx.ui.logs import Stream
from airflow_torchx.ui.sweep_table import Member, cells


def read_items(client: ClusterClient, app_id: str, status: JobStatus) -> list[Item]:
    """Return the job's items. All pages share what has been read of them."""
    table, lock = _table(client, app_id)
    with lock:
        return table.read(status)


def item_members(client: ClusterClient, app_id: str, status: JobStatus) -> list[Member]:
    return [
        Member(
            item.index,
            item.state,
            item.message,
            arguments=cells(item.value, "" if isinstance(item.value, dict) else "item"),
            result=item.result,
            metrics_file=None if item.state == "PENDING" else item_stream(client, item, "metrics"),
            # An item that failed runs again if its job is restarted.
            ended=status.ended or item.state == "SUCCEEDED",
        )
        for item in read_items(client, app_id, status)
    ]


def item_stream(client: ClusterClient, item: Item, name: str) -> Stream:
    """Return an item's metrics, or its one log."""
    part = item.log_range(0, 0, "metrics" if name == "metrics" else "combined")
    return Stream(client, part.app_id, part.replica, part.stream)


@cached(LRUCache(16), lock=threading.Lock())
def _table(client: ClusterClient, app_id: str) -> tuple[ItemTable, threading.Lock]:
    return ItemTable(client, app_id), threading.Lock()
