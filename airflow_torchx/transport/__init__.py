"""How the worker reaches a cluster's commands and files. Nothing above this layer assumes a shared disk."""

from airflow_torchx.models.cluster import Cluster
from airflow_torchx.transport.base import LocalTransport, Transport


def transport_for(cluster: Cluster) -> Transport:
    if not (cluster.endpoint.host or cluster.endpoint.extra.get("ssh_command")):
        return LocalTransport()
    from airflow_torchx.transport.ssh import SshTransport  # The SSH library is slow to import.

    return SshTransport(cluster)
