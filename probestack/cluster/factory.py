"""Make the cluster that the settings ask for. Every stage gets its workers from here."""

from probestack.cluster.workers import Cluster, InProcessCluster
from probestack.config.cluster import ClusterConfig


def open_cluster(config: ClusterConfig) -> Cluster:
    """Make the cluster that the settings describe. No worker starts until one is needed."""
    if config.runs_in_process:
        return InProcessCluster(config)
    from probestack.cluster.dask import DaskCluster

    return DaskCluster(config)
