"""The first module that a template process imports, and the hook that its workers run."""

import os

from threadpoolctl import threadpool_limits

from probestack.cluster.process import limit_spinning
from probestack.garbage_collection import freeze_imports

limit_spinning()
freeze_imports()


def dask_setup(worker: object) -> None:
    """Give the libraries this worker's threads. They were loaded with the template's one."""
    import torch

    threadpool_limits(n_threads := int(os.environ["OMP_NUM_THREADS"]))
    torch.set_num_threads(n_threads)
