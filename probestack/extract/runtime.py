"""A decoder for a model on this machine's best device. It captures nothing yet."""

from dataclasses import replace
from functools import partial

import psutil
import torch
from transformers import PreTrainedModel

from probestack.extract.engine import loading
from probestack.extract.engine.answers import StopRule
from probestack.extract.engine.architectures import Architecture
from probestack.extract.engine.capture import Sites
from probestack.extract.engine.decode import Decoder
from probestack.extract.engine.linear import can_lay_out, lay_out_linear_layers
from probestack.extract.engine.memory import default_budget
from probestack.extract.models import ModelSource
from probestack.extract.prompts import Prompter
from probestack.store.manifest import DecodingRecipe


def load_model(source: ModelSource, dtype: str | None = None, n_gpus: int = 1) -> PreTrainedModel:
    device = loading.best_device()
    dtype = dtype or loading.native_dtype(device)
    model = loading.load_model(source.weights_folder(), dtype, device, n_gpus)
    if can_lay_out(model):
        lay_out_linear_layers(model)
    return model


def decoder_for(
    model: PreTrainedModel,
    prompter: Prompter,
    decoding: DecodingRecipe,
    batch_size: int | None = None,
) -> Decoder:
    tokenizer = prompter.tokenizer
    rule = StopRule(
        decoding.max_new_tokens,
        loading.end_token_ids(model, tokenizer) | prompter.end_of_turn_ids(),
        decoding.stop,
        partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False),
    )
    # What an earlier decoder has let go of counts as free.
    torch.cuda.empty_cache()
    budget = default_budget(model.device, psutil.virtual_memory().available)
    sites = Sites(Architecture.of(model.config), components=(), positions=(), layers=())
    return Decoder(model, sites, rule, replace(budget, rows=batch_size or budget.rows))
