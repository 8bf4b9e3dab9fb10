"""The slow imports of every command and server, done once by the process that they fork from."""

import gc
import os
from importlib import import_module

from probestack.cluster.resources import thread_settings
from probestack.flows.server import quiet_prefect

gc.set_threshold(100_000)
quiet_prefect()
os.environ.update(thread_settings(1), HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1")
for module in (
    "altair",
    "duckdb",
    "prefect.flow_engine",
    "prefect.task_engine",
    "probestack.cli",
    "probestack.cluster.dask",
    "probestack.detector.export",
    "probestack.engine.runner",
    "probestack.flows.experiment",
    "probestack.flows.extraction",
    "probestack.train.worker",
    "pytest",
    "sklearn.linear_model",
    "transformers.models.llama.modeling_llama",
    "zarr",
):
    import_module(module)
# A collection would write to each object, and so make every child copy all of this memory.
gc.freeze()
