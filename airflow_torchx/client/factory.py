"""Getting the client of a cluster."""

import threading

from cachetools import LRUCache, cached

from airflow_torchx.backends import NATIVE_SCHEDULERS, scheduler_client_type
from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.native import NativeClient
from airflow_torchx.models.cluster import Cluster


def client_for(cluster: Cluster) -> ClusterClient:
    """Return a new client."""
    if cluster.scheduler in NATIVE_SCHEDULERS:
        return NativeClient(scheduler_client_type(cluster.scheduler)(cluster))
    from airflow_torchx.backends.torchx import TorchXClient  # It imports all of TorchX's schedulers.

    return TorchXClient(cluster)


@cached(LRUCache(64), key=lambda cluster: cluster.identity, lock=threading.Lock())
def shared_client(cluster: Cluster) -> ClusterClient:
    """Return this process's one client for following and cancelling a cluster's jobs.

    Do not submit through it: clusters with different options for new jobs, such as a partition, share it.
    """
    return client_for(cluster)
