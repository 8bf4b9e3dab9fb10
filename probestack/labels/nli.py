"""Define the `nli` labeller, for which a response is right if it entails a reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from probestack.config.labels import LabelConfig
from probestack.errors import ConfigError
from probestack.labels.base import AnswerLabeller, AnswerToLabel, Verdict
from probestack.models.helper import find_helper, helper_job
from probestack.models.pair_classifier import Pair, PairClassifier
from probestack.models.source import ModelSource

DEFAULT_MODEL = "facebook/bart-large-mnli"
_ENTAILED_ABOVE = 0.5


def prepare(config: LabelConfig) -> AnswerLabeller:
    """Call a response right if an NLI model finds that it entails a reference."""
    if config.labeller_endpoint:
        raise ConfigError("The nli labeller runs its own model; judge and spans take an endpoint.")
    source = find_helper(config.labeller_model or DEFAULT_MODEL)
    model = PairClassifier(source)
    check = partial(model.require_nli, "entailment")
    job = partial(helper_job, source, _entailment)
    return AnswerLabeller(_Entailment(model), source.identity, costly=True, check=check, job=job)


def _entailment(source: ModelSource, n_gpus: int) -> "_Entailment":
    return _Entailment(PairClassifier(source))


def pairs_of(answer: AnswerToLabel) -> dict[Pair, str]:
    """Map each (premise, hypothesis) pair to its reference.

    Aliases that differ only in case count once.
    """
    references = {reference.casefold(): reference for reference in reversed(answer.references)}

    def stated(text: str) -> str:
        return f"{answer.question} The answer is: {text}".strip()

    return {(stated(answer.final), stated(text)): text for text in references.values()}


@dataclass(frozen=True)
class _Entailment:
    model: PairClassifier

    def __call__(self, answers: Sequence[AnswerToLabel]) -> list[Verdict]:
        pairs = [pairs_of(answer) if answer.response.strip() else {} for answer in answers]
        probabilities = self._probabilities(
            list(dict.fromkeys(pair for own in pairs for pair in own))
        )
        return [_verdict(own, probabilities) for own in pairs]

    def _probabilities(self, pairs: list[Pair]) -> dict[Pair, float]:
        """Return the probability of entailment for each pair that fits the model untruncated."""
        if not pairs:
            return {}
        self.model.require_nli("entailment")
        if not (fitting := list(compress(pairs, self.model.fit(pairs)))):
            return {}
        logits = self.model.logits(fitting)
        logs = logits[:, self.model.classes["entailment"]] - np.logaddexp.reduce(logits, axis=1)
        return dict(zip(fitting, np.exp(logs).tolist(), strict=True))


def _verdict(references: dict[Pair, str], probabilities: dict[Pair, float]) -> Verdict:
    if not references:
        return Verdict(hallucinated=True)
    best = max(references, key=lambda pair: probabilities.get(pair, -1))
    right = probabilities.get(best, -1) > _ENTAILED_ABOVE
    if not right and not references.keys() <= probabilities.keys():
        return Verdict(hallucinated=None, raw="(too long for the NLI model)")
    return Verdict(hallucinated=not right, score=probabilities[best], raw=references[best])
