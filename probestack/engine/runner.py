"""Set a model up as a recipe says. Extraction, detectors and judges all generate through this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl
import psutil
import torch
from transformers import PreTrainedModel

from probestack.engine.capture import NOTHING, CaptureChoice, CaptureSpec
from probestack.engine.choice import BackendChoice, choose_backend
from probestack.engine.decoders.base import Decoder, build_decoder
from probestack.engine.endings import stop_criteria
from probestack.engine.loop import Engine, Executor, OnRowsDone, call_directly
from probestack.engine.memory import default_budget, for_answers_of
from probestack.engine.reasoning import locate_parts, with_opening_marker
from probestack.engine.requests import Request
from probestack.engine.results import Generation
from probestack.errors import ModelError
from probestack.kernels.library import note_on_kernels
from probestack.models import loading, prepacking
from probestack.models.architectures import Architecture
from probestack.models.context_tokens import context_ranges
from probestack.models.prompts import PromptBuilder
from probestack.models.source import ModelSource
from probestack.sites import CONTEXT_ATTENTION, CONTRAST_PAIR
from probestack.store.recipe import DecodingRecipe


def load_model(source: ModelSource, dtype: str | None = None, n_gpus: int = 1) -> PreTrainedModel:
    """Load a model onto this machine's best device, ready for either back end."""
    if source.loaded:
        return source.loaded.model
    device = loading.best_device()
    model = loading.load_causal_model(source, dtype or loading.native_dtype(device), device, n_gpus)
    return prepare_model(model)


def prepare_model(model: PreTrainedModel) -> PreTrainedModel:
    """Make a loaded model as fast as it can be while it stays exact."""
    architecture = Architecture.of(model)
    use_exact_attention(model)
    # A recurrent layer's decoding step computes with weights in ways that the trial did not see.
    if prepacking.can_prepack(model) and not architecture.mixes_without_attention:
        prepacking.prepack_linear_layers(model, architecture.borrowed_layers)
    return model


def use_exact_attention(model: PreTrainedModel) -> None:
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default attention leaves the cap out.


@dataclass(frozen=True)
class ModelRunner:
    """A loaded model with its prompts and its decoder."""

    prompts: PromptBuilder
    engine: Engine
    decoder: Decoder
    notes: tuple[str, ...] = ()
    """Sentences that say why the model runs more slowly than it could."""

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        prompts: PromptBuilder,
        decoding: DecodingRecipe,
        capture: CaptureChoice = NOTHING,
        batch_size: int | None = None,
        probe_fields: Mapping[str, Any] | None = None,
        engine_name: str = "auto",
        executor: Executor = call_directly,
    ) -> "ModelRunner":
        """Build a runner for a loaded model.

        `probe_fields` holds what the decoder takes from trained probes, such as its shifts.
        """
        choice = choose_backend(model, engine_name)
        decoder = build_decoder(decoding.decoder, {**dict(decoding), **(probe_fields or {})})
        _require_support(decoding.decoder, decoder, choice)
        # Memory that an earlier engine has freed should count as available.
        torch.cuda.empty_cache()
        budget = default_budget(model.device, psutil.virtual_memory().available)
        budget = replace(budget, rows=batch_size or budget.rows)
        budget = for_answers_of(budget, decoding.max_new_tokens)
        endings = dict(zip(CONTRAST_PAIR, prompts.contrast_endings(), strict=True))
        locate = partial(locate_parts, prompts)
        spec = CaptureSpec(choice.backend.architecture, endings=endings, locate_parts=locate)
        spec = spec.selecting(capture)
        stop = stop_criteria(prompts, decoding, loading.end_token_ids(model, prompts.tokenizer))
        engine = Engine(choice.backend, spec, stop, budget, executor)
        notes = choice.note, note_on_kernels(model.device, model.dtype)
        return cls(prompts, engine, decoder, tuple(filter(None, notes)))

    def with_contexts(self, requests: Sequence[Request], rows: pl.DataFrame) -> list[Request]:
        """Mark each request's context, if it is needed. The rows have equally many draws each."""
        components = *self.engine.spec.components, *self.decoder.own_capture.components
        if CONTEXT_ATTENTION not in components or not requests:
            return list(requests)
        n_draws = len(requests) // len(rows)
        prompt_ids = [request.prompt_ids for request in requests[::n_draws]]
        ranges = context_ranges(self.prompts, rows, prompt_ids)
        return [replace(each, context=ranges[n // n_draws]) for n, each in enumerate(requests)]

    def generate(self, requests: Sequence[Request], on_rows_done: OnRowsDone = int) -> Generation:
        """Answer the requests with the runner's decoder."""
        return self.with_markers(self.decoder.generate(self.engine, requests, on_rows_done))

    def with_markers(self, generation: Generation) -> Generation:
        """Give each answer whose thinking was cut off the marker that its prompt opened it with."""
        for answer in generation.answers:
            answer.text = with_opening_marker(self.prompts, answer.text)
        return generation


def _require_support(name: str, decoder: Decoder, choice: BackendChoice) -> None:
    if need := decoder.unmet_need(choice.backend):
        reason = choice.note or f"This model runs on the engine '{choice.name}'."
        raise ModelError(f"The decoder '{name}' needs {need}. {reason}")
