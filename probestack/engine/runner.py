"""Set a model up as a recipe says. Extraction, detectors and judges all generate through this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel

from probestack.engine.attention import register_attention
from probestack.engine.capture import NOTHING, CaptureChoice, CaptureSpec
from probestack.engine.decoders.base import Decoder, build_decoder
from probestack.engine.loop import Engine, Generation, OnRowsDone, default_budget
from probestack.engine.requests import Request, StopCriteria
from probestack.models import loading, onednn
from probestack.models.architectures import Architecture
from probestack.models.prompts import PromptBuilder
from probestack.models.source import ModelSource
from probestack.sites import CONTRAST_PAIR
from probestack.store.recipe import DecodingRecipe


def load_model(source: ModelSource, dtype: str | None = None, n_gpus: int = 1) -> PreTrainedModel:
    """Load a model onto this machine's best device, with the engine's attention."""
    device = loading.best_device()
    dtype = dtype or loading.native_dtype(device)
    model = loading.load_causal_model(source, dtype, device, n_gpus)
    model.set_attn_implementation(register_attention())
    if onednn.can_prepack(model):
        onednn.prepack_linear_layers(model)
    return model


@dataclass(frozen=True)
class ModelRunner:
    """A loaded model with its prompts and its decoder."""

    prompts: PromptBuilder
    engine: Engine
    decoder: Decoder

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
    ) -> "ModelRunner":
        """Build a runner for a loaded model.

        `probe_fields` holds what the decoder takes from trained probes, such as its shifts.
        """
        # Memory that an earlier engine has freed should count as available.
        torch.cuda.empty_cache()
        budget = default_budget(model.device, psutil.virtual_memory().available)
        budget = replace(budget, rows=batch_size or budget.rows)
        endings = dict(zip(CONTRAST_PAIR, prompts.contrast_endings(), strict=True))
        spec = CaptureSpec(Architecture.of(model.config), endings=endings).selecting(capture)
        engine = Engine(model, spec, _stop_criteria(model, prompts, decoding), budget)
        decoder = build_decoder(decoding.decoder, {**dict(decoding), **(probe_fields or {})})
        return cls(prompts, engine, decoder)

    def generate(self, requests: Sequence[Request], on_rows_done: OnRowsDone = int) -> Generation:
        """Answer the requests with the runner's decoder."""
        generation = self.decoder.generate(self.engine, requests, on_rows_done)
        for answer in generation.answers:
            # Without the tag, labellers would take thinking that was cut off for an answer.
            if self.prompts.opens_thinking and "</think>" not in answer.text:
                answer.text = f"<think>{answer.text.removeprefix('<think>')}"
        return generation


def _stop_criteria(
    model: PreTrainedModel, prompts: PromptBuilder, decoding: DecodingRecipe
) -> StopCriteria:
    detokenizer = prompts.detokenizer
    return StopCriteria(
        decoding.max_new_tokens,
        loading.end_token_ids(model, prompts.tokenizer) | prompts.end_of_turn_ids(),
        decoding.stop,
        detokenizer.text if decoding.keep_leading_space else detokenizer.standalone_text,
        skip_leading_space=decoding.keep_leading_space,
    )
