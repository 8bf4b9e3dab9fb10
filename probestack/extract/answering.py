"""A model set up as a recipe says. Extraction and live detectors both answer through it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from transformers import PreTrainedModel

from probestack.config.extract import CONTRAST_PAIR
from probestack.extract.decoders import DECODERS
from probestack.extract.engine.answers import Answer, Request
from probestack.extract.engine.capture import Sites
from probestack.extract.engine.decode import Activations, Decoded, Decoder, Gate
from probestack.extract.guide import Guide
from probestack.extract.models import ModelSource, load_tokenizer
from probestack.extract.prompts import Prompter
from probestack.extract.runtime import decoder_for
from probestack.store.manifest import CaptureRecipe, Recipe

OnRowsDone = Callable[[int], object]


class Answerer:
    def __init__(self, prompter: Prompter, decoder: Decoder, capture: CaptureRecipe) -> None:
        """Takes the model and its settings from `decoder`, so that several can share them."""
        in_one_pass = tuple(name for name in capture.positions if name not in CONTRAST_PAIR)
        sites = Sites(decoder.sites.architecture, capture.components, in_one_pass, capture.layers)
        self.prompter, self.decoder = prompter, decoder.capturing(sites)
        self.search: Callable[[Sequence[Request], OnRowsDone], list[Answer]] | None = None
        """Finds the answers among many, after which the decoder reads them as given."""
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
        guide: Guide | None = None,
    ) -> "Answerer":
        prompter = Prompter(recipe.prompt, load_tokenizer(source))
        decoder = decoder_for(model, prompter, recipe.decoding, batch_size)
        answerer = cls(prompter, decoder, recipe.capture)
        DECODERS[recipe.decoding.decoder].set_up(answerer, recipe.decoding, guide)
        return answerer

    def capturing(self, capture: CaptureRecipe) -> "Answerer":
        """A greedy one with the same model."""
        return Answerer(self.prompter, self.decoder, capture)

    def answer(
        self, requests: Sequence[Request], on_rows_done: OnRowsDone = int, gate: Gate | None = None
    ) -> Decoded:
        if self.search:
            answers = self.search(requests, on_rows_done)
            found = [
                Request(r.prompt_ids, answer.ids) for r, answer in _captured(requests, answers)
            ]
            decoded = Decoded(answers, self.decoder.decode(found).activations)
        else:
            decoded = self.decoder.decode(requests, on_rows_done, gate)
        for answer in decoded.answers:
            # Without the tag, labellers would take thinking that was cut off for an answer.
            if self._opens_thinking and "</think>" not in answer.text:
                answer.text = f"<think>{answer.text.removeprefix('<think>')}"
        pairs = self._contrast_pairs(requests, decoded.answers)
        return Decoded(decoded.answers, decoded.activations | pairs)

    def _contrast_pairs(self, requests: Sequence[Request], answers: list[Answer]) -> Activations:
        """Each answer is read twice more, followed by a yes and by a no."""
        if self._pair_reader is None:
            return {}
        said = [[*r.prompt_ids, *answer.ids] for r, answer in _captured(requests, answers)]
        pairs: Activations = {}
        for position, ending in zip(CONTRAST_PAIR, self.prompter.contrast_endings(), strict=True):
            read = self._pair_reader.decode([Request(ids + ending, given_ids=[]) for ids in said])
            pairs |= {(name, position): states for (name, _), states in read.activations.items()}
        return pairs


def _captured(requests: Sequence[Request], answers: list[Answer]) -> list[tuple[Request, Answer]]:
    return [pair for pair in zip(requests, answers, strict=True) if pair[0].captured]
