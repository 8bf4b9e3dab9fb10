"""A model set up as a recipe says. Extraction and live detectors both answer through it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from transformers import PreTrainedModel

from probestack.config.extract import CONTRAST_PAIR
from probestack.extract.decoders import decoder_for
from probestack.extract.engine.answers import Answer, Request
from probestack.extract.engine.capture import Sites
from probestack.extract.engine.decode import Activations, Decoded, Decoder, Gate
from probestack.extract.models import ModelSource, load_tokenizer
from probestack.extract.prompts import Prompter
from probestack.store.manifest import CaptureRecipe, Recipe


class Answerer:
    def __init__(self, prompter: Prompter, decoder: Decoder, capture: CaptureRecipe) -> None:
        """Takes the model and its settings from `decoder`, so that several can share them."""
        in_one_pass = tuple(name for name in capture.positions if name not in CONTRAST_PAIR)
        sites = Sites(decoder.sites.architecture, capture.components, in_one_pass, capture.layers)
        self.prompter, self.decoder = prompter, decoder.capturing(sites)
        self._opens_thinking = prompter.opens_thinking()
        self._pair_reader = None
        if in_one_pass != capture.positions:
            self._pair_reader = decoder.capturing(replace(sites, positions=("prompt_last",)))

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        source: ModelSource,
        recipe: Recipe,
        batch_size: int | None = None,
    ) -> "Answerer":
        prompter = Prompter(recipe.prompt, load_tokenizer(source))
        decoder = decoder_for(model, prompter, recipe.decoding, batch_size)
        return cls(prompter, decoder, recipe.capture)

    def answer(
        self,
        requests: Sequence[Request],
        on_rows_done: Callable[[int], object] = int,
        gate: Gate | None = None,
    ) -> Decoded:
        decoded = self.decoder.decode(requests, on_rows_done, gate)
        for answer in decoded.answers:
            # Without the tag, labellers would take thinking that was cut off for an answer.
            if self._opens_thinking and "</think>" not in answer.text:
                answer.text = f"<think>{answer.text}"
        pairs = self._contrast_pairs(requests, decoded.answers)
        return Decoded(decoded.answers, decoded.activations | pairs)

    def _contrast_pairs(self, requests: Sequence[Request], answers: list[Answer]) -> Activations:
        """Each answer is read twice more, followed by a yes and by a no."""
        if self._pair_reader is None:
            return {}
        said = [[*r.prompt_ids, *answer.ids] for r, answer in zip(requests, answers, strict=True)]
        pairs: Activations = {}
        for position, ending in zip(CONTRAST_PAIR, self.prompter.contrast_endings(), strict=True):
            read = self._pair_reader.decode([Request(ids + ending, given_ids=[]) for ids in said])
            pairs |= {(name, position): states for (name, _), states in read.activations.items()}
        return pairs
