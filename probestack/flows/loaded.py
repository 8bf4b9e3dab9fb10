"""Extract one store with a model that the caller has loaded, on the caller's own thread.

Workers could not reach that model, and Prefect would take longer to start than a few questions take
to answer.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from probestack.cluster.workers import InProcessCluster
from probestack.config.cluster import IN_PROCESS, ClusterConfig
from probestack.config.experiment import StoreConfig
from probestack.engine.borrowing import borrowed
from probestack.errors import ConfigError
from probestack.extract.capture_plan import with_added_sites
from probestack.extract.known_answers import forget_prompts
from probestack.extract.plan import ExtractionPlan, plan_extraction
from probestack.flows.extraction import extract_and_label
from probestack.flows.preview import check_before_extraction, preview
from probestack.flows.tasks import without_prefect
from probestack.models.in_memory import dtype_of, find_loaded
from probestack.progress import note


def extract_loaded(
    model: PreTrainedModel, tokenizer: Any, store: StoreConfig, where: ClusterConfig
) -> ExtractionPlan:
    """Extract and label one store, and return what was planned."""
    store, here = _in_own_dtype(store, dtype_of(model)), InProcessCluster(_in_this_process(where))
    try:
        with borrowed(model), without_prefect(), here:
            find = partial(find_loaded, model, tokenizer)
            plan = with_added_sites(plan_extraction(store, find_model=find))
            preview([plan], show=note)
            check_before_extraction([plan])
            extract_and_label(plan, here)
    finally:
        forget_prompts()
    return plan


def _in_own_dtype(store: StoreConfig, dtype: str) -> StoreConfig:
    if store.extract.dtype not in (None, dtype):
        raise ConfigError(
            f"The loaded model is in {dtype}, and is never cast; load it in "
            f"{store.extract.dtype}, or leave out `dtype`."
        )
    return replace(store, extract=store.extract.model_copy(update={"dtype": dtype}))


def _in_this_process(where: ClusterConfig) -> ClusterConfig:
    if where.scheduler not in (None, IN_PROCESS) or (where.workers or 1) > 1:
        raise ConfigError(
            "A loaded model runs in this process; leave out `scheduler` and `workers`, or give the "
            "model's hub id or folder."
        )
    return ClusterConfig(scheduler=IN_PROCESS, retries=where.retries)
