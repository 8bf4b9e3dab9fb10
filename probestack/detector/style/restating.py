"""Restate given answers as the model would have written them.

A probe has only seen the model's own answers, and takes any other style for a sign of
hallucination. So a response that gives the model's own answer is replaced by that answer, and any
other by its core, in the spelling that the model finds likeliest.
"""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from probestack.detector.model import DetectorModel
from probestack.detector.style.candidates import Candidates, ParsedResponse, candidates
from probestack.detector.style.wording import Wording
from probestack.engine.requests import Request
from probestack.store.recipe import CaptureRecipe

_MAX_CHARACTERS = 1000
"""A longer response is no short answer, and is read as it is written."""

# These leave room for a spelling that takes more tokens, and for a contrast pair's ending.
_SPARE_TOKENS = 32
_NO_SITES = CaptureRecipe(components=(), positions=(), layers=())


class Restater:
    """A detector's model, set up to restate answers."""

    def __init__(self, model: DetectorModel, context_tokens: int) -> None:
        from probestack.detector.style.cores import CoreFinder
        from probestack.engine.decoders.base import Decoder

        # The detector's own decoder may skip questions.
        self._model = replace(model, runner=replace(model.runner, decoder=Decoder()))
        self._context_tokens = context_tokens
        self._finder = CoreFinder(model.runner.engine, model.prompts, context_tokens)

    def restate(self, rows: pl.DataFrame, requests: Sequence[Request]) -> pl.Series:
        """Return each row's response, restated if it was given. No row depends on another."""
        responses = rows["response"]
        if not (chosen := self._given_short_answers(responses, requests)):
            return responses
        model, some = self._model.capturing(_NO_SITES), rows[chosen]
        own = model.run(some.with_columns(response=pl.lit(None, pl.String))).rows["response"]
        options = self._candidates(
            list(map(Wording, some["response"], some["question"])),
            list(map(Wording, own, some["question"])),
        )
        return responses.clone().scatter(chosen, _likeliest(model, some, options))

    def _given_short_answers(self, responses: pl.Series, requests: Sequence[Request]) -> list[int]:
        """Return the rows with a short given response, and room in the context for another."""
        room = self._context_tokens - self._model.runner.engine.stop.max_new_tokens - _SPARE_TOKENS
        return [
            number
            for number, (request, response) in enumerate(zip(requests, responses, strict=True))
            if request.given_ids
            and len(response) <= _MAX_CHARACTERS
            and len(request.prompt_ids) + len(request.given_ids) <= room
        ]

    def _candidates(self, given: Sequence[Wording], own: Sequence[Wording]) -> list[Candidates]:
        found: list[Candidates] = [{each.response: 0} for each in own]
        differing = [n for n in range(len(own)) if not given[n].has_same_words(own[n])]
        given, own = [given[n] for n in differing], [own[n] for n in differing]
        # A chat model puts its answer in a sentence. Any other's is all core, as in its prompt.
        is_chat = self._model.prompts.recipe.chat
        own_cores = self._finder.find(own) if is_chat else [each.whole for each in own]
        responses = map(ParsedResponse, given, self._finder.find(given))
        frames = map(ParsedResponse, own, own_cores)
        for n, response, frame in zip(differing, responses, frames, strict=True):
            found[n] = candidates(response, frame)
        return found


def _likeliest(
    model: DetectorModel, rows: pl.DataFrame, options: Sequence[Candidates]
) -> list[str]:
    """Return the candidate of each row that is likeliest as the model's answer."""
    contested = [(n, text) for n, some in enumerate(options) if len(some) > 1 for text in some]
    texts = pl.Series([text for _, text in contested], dtype=pl.String)
    read = model.run(rows[[n for n, _ in contested]].with_columns(response=texts))
    totals = [dict(some) for some in options]
    for (n, text), answer in zip(contested, read.answers, strict=True):
        totals[n][text] += sum(answer.logprobs)
    return [max(some, key=some.__getitem__) for some in totals]
