"""The table of decoders. Planning reads it too, so each imports its part of the engine itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from probestack.extract.engine.answers import Answer, Request
from probestack.extract.guide import Guide, Rater
from probestack.store.manifest import DecodingRecipe

if TYPE_CHECKING:
    from probestack.extract.answering import Answerer, OnRowsDone

REQUIRED = object()
SAMPLING = {
    "samples": 0,
    "temperature": 1.0,
    "top_k": None,
    "top_p": 1.0,
    "sample_seed": 0,
    "sample_activations": False,
}
_CANDIDATES_AT_ONCE = 256


@dataclass(frozen=True)
class DecoderKind:
    set_up: "Callable[[Answerer, DecodingRecipe, Any], None]"
    """Gives an answerer its strategy or its search. The last argument is any guide."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Of each setting that it takes."""
    compares_contexts: bool = False


def _greedy(answerer: "Answerer", decoding: DecodingRecipe, guide: None = None) -> None:
    from probestack.extract.engine.strategies.sampling import Sampling

    answerer.decoder.strategy = Sampling(decoding.temperature, decoding.top_k, decoding.top_p)


def _iti(answerer: "Answerer", decoding: DecodingRecipe, guide: Guide) -> None:
    from probestack.extract.engine.strategies.iti import Iti

    model = answerer.decoder.model
    like = next(model.parameters())
    shifts = {
        n: like.new_tensor(shift) * (decoding.strength or 0) for n, shift in guide.shifts.items()
    }
    answerer.decoder.strategy = Iti(shifts)


def _dola(answerer: "Answerer", decoding: DecodingRecipe, guide: None) -> None:
    from probestack.extract.engine.strategies.dola import Dola

    answerer.decoder.strategy = Dola(decoding.early_layers, decoding.repetition_penalty)


def _cad(answerer: "Answerer", decoding: DecodingRecipe, guide: None) -> None:
    from probestack.extract.engine.strategies.cad import Cad

    answerer.decoder.strategy = Cad(decoding.strength or 0)


def _opera(answerer: "Answerer", decoding: DecodingRecipe, guide: None) -> None:
    from probestack.extract.engine.strategies.beams import Settings
    from probestack.extract.engine.strategies.opera import Opera

    nothing = replace(answerer.decoder.sites, components=(), positions=(), layers=())
    finder = answerer.decoder.capturing(
        nothing, Opera(Settings(decoding.strength or 0, decoding.beams))
    )
    answerer.search = lambda requests, on_rows_done: (
        finder.decode([replace(each, captured=False) for each in requests], on_rows_done).answers
    )


def _rerank(answerer: "Answerer", decoding: DecodingRecipe, guide: Guide) -> None:
    assert guide.rater
    sampler = answerer.capturing(guide.rater.capture)
    _greedy(sampler, decoding)
    answerer.search = partial(_most_trusted, sampler, guide.rater, decoding.samples)


def _most_trusted(
    sampler: "Answerer",
    rater: Rater,
    n_samples: int,
    requests: Sequence[Request],
    on_rows_done: "OnRowsDone",
) -> list[Answer]:
    """Each question's requests are its main one and then its samples. So are its answers."""
    draws = [replace(each, captured=True) for each in requests if each.seed is not None]
    step = n_samples * max(1, _CANDIDATES_AT_ONCE // n_samples)
    answers = []
    for start in range(0, len(draws), step):
        decoded = sampler.answer(draws[start : start + step], on_rows_done)
        scores = rater.scores(decoded.activations, rater.capture.layers, decoded.answers)
        for first in range(0, len(scores), n_samples):
            own = slice(first, first + n_samples)
            answers += [decoded.answers[own][scores[own].argmin()], *decoded.answers[own]]
        on_rows_done(len(scores) // n_samples)
    return answers


DECODERS = {
    "greedy": DecoderKind(_greedy, SAMPLING),
    "iti": DecoderKind(
        _iti, {"strength": 15.0, "heads": 48, "probe_store": REQUIRED, "probe_run": None}
    ),
    "dola": DecoderKind(
        _dola,
        {
            "early_layers": lambda n_layers: tuple(range(0, max(1, n_layers // 2), 2)),
            "repetition_penalty": 1.2,
        },
    ),
    "cad": DecoderKind(_cad, {"strength": 1.0}, compares_contexts=True),
    "opera": DecoderKind(_opera, {"strength": 1.0, "beams": 5}),
    "rerank": DecoderKind(_rerank, SAMPLING | {"samples": 10, "detector": REQUIRED}),
}
