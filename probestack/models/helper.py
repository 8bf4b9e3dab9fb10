"""Find a helper model, such as one for NLI or a judge, and prepare it for the workers."""

from collections.abc import Callable
from functools import partial

from probestack.cluster.helper_job import HelperJob, Inputs, Outputs
from probestack.config.extract import ModelConfig
from probestack.errors import ModelError
from probestack.models.own_code import UntrustedCodeError
from probestack.models.source import ModelSource, find_model

# This is for Python and torch, and for a batch's activations or cache.
_WORKING_BYTES = 2 * 2**30


def find_helper(name: str) -> ModelSource:
    """Pin a helper model, given as a hub id or a folder."""
    try:
        return find_model(ModelConfig(name=name), None)
    except UntrustedCodeError:
        raise ModelError(
            f"The model {name} needs its own Python code, which is never run for a helper model; "
            "choose another, or serve a judge at an endpoint."
        ) from None


def helper_job(
    source: ModelSource, build: Callable[[ModelSource, int], Callable[[Inputs], Outputs]]
) -> HelperJob[Inputs, Outputs]:
    """Download the weights, so that the workers do not all do so, and describe their job.

    `build` is a module's function. It takes the model and its number of GPUs.
    """
    source = source.fetched()
    # Weights that are saved in 16 bits may be run in 32.
    n_bytes = 2 * source.weight_bytes() + _WORKING_BYTES
    return HelperJob((build, source), partial(build, source), n_bytes, source.local_files())
