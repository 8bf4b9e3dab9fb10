"""A decoder for a model on this machine's best device. It captures nothing yet."""

from dataclasses import replace
from functools import partial

from probestack.extract.engine import loading
from probestack.extract.engine.answers import StopRule
from probestack.extract.engine.architectures import Architecture
from probestack.extract.engine.capture import Sites
from probestack.extract.engine.decode import Decoder
from probestack.extract.models import ModelSource
from probestack.extract.prompts import Prompter
from probestack.store.manifest import DecodingRecipe


def load_decoder(
    source: ModelSource,
    prompter: Prompter,
    decoding: DecodingRecipe,
    dtype: str | None = None,
    batch_size: int | None = None,
) -> Decoder:
    device, tokenizer = loading.best_device(), prompter.tokenizer
    dtype = dtype or loading.native_dtype(device)
    model = loading.load_model(source.weights_folder(), dtype, device)
    rule = StopRule(
        decoding.max_new_tokens,
        loading.end_token_ids(model, tokenizer) | prompter.end_of_turn_ids(),
        decoding.stop,
        partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False),
    )
    budget = loading.default_budget(device, model.get_memory_footprint())
    sites = Sites(Architecture.of(model.config), components=(), positions=(), layers=())
    return Decoder(model, sites, rule, replace(budget, rows=batch_size or budget.rows))
