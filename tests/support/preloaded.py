"""The slow imports of every command, done once by the process that the killed ones fork from."""

from importlib import import_module

from probestack.flows.server import quiet_prefect

quiet_prefect()
for module in (
    "prefect.flow_engine",
    "prefect.task_engine",
    "probestack.cli",
    "probestack.detector.export",
    "probestack.engine.runner",
    "probestack.flows.extraction",
    "probestack.train.worker",
    "sklearn.linear_model",
    "transformers.models.llama.modeling_llama",
    "zarr",
):
    import_module(module)
