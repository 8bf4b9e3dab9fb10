"""Where the work runs."""

from probestack.config.base import Settings
from probestack.config.extract import Count


class ClusterConfig(Settings):
    workers: Count = None
    """Local worker processes. By default one per GPU, or as many as cores and memory allow."""

    scheduler: str | None = None
    """Address of a running Dask scheduler, to use in place of local workers."""
