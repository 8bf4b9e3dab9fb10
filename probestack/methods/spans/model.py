"""Define all that a span detector has learnt, and rate answers with it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from probestack.methods.features import ActivationReader
from probestack.methods.probe_kinds import SEQUENCE_PROBE
from probestack.methods.recalibration import Recalibration, logits_of
from probestack.methods.rules import sigmoid, softly_bounded
from probestack.methods.scoring import SavedProbes, probes_named, saved_probes
from probestack.methods.spans.signals import ShardAnswers
from probestack.methods.spans.text import TOKEN_PROBABILITIES, AnswerText
from probestack.store.captures import Sites
from probestack.store.catalogue import united
from probestack.store.manifest import Manifest
from probestack.store.records import StoredFields
from probestack.store.runs import RULE_FILE, ProbeRun
from probestack.store.span_runs import SPAN_BLOCK, SPAN_RATINGS


class Smoothing(StoredFields):
    """A mixture of two averages of token probabilities: a Gaussian one, and the sentence's."""

    sigma: float
    sentence_share: float

    def apply(self, text: AnswerText, values: np.ndarray) -> np.ndarray:
        nearby = text.tokens.smoothed(values, self.sigma)
        mixed = nearby + self.sentence_share * (text.mean_by_sentence(values) - nearby)
        return text.mean_by_word(mixed)


class SpanRule(StoredFields):
    """How the scores of tokens are fused, smoothed, and cut into spans."""

    weights: dict[str, float]
    """The weight of each input in a token's logit. An input is a probe, or else `AnswerText`'s."""
    bias: float
    smoothing: Smoothing
    token_threshold: float
    span_calibration: Recalibration
    """The map from a span's mean token probability to its expected share of unsupported text."""
    answer_weights: tuple[float, ...]
    """The weights of an answer's `peaks` in its logit."""
    answer_bias: float
    probability_threshold: float
    """The probability at or above which a whole answer is flagged."""

    @property
    def needs_logits(self) -> bool:
        """Whether the model has to run to its end, to give the probabilities of the tokens."""
        return not self.weights.keys().isdisjoint(TOKEN_PROBABILITIES)

    def rate(self, text: AnswerText, logits: Mapping[str, np.ndarray]) -> pl.DataFrame:
        """Return the `SPAN_RATINGS` of some answers, given their tokens' logits by probe."""
        fused = stacked(self.weights, self.bias, text, logits)
        by_token = self.smoothing.apply(text, fused)
        by_answer = sigmoid(self.answer_weights @ peaks(text, fused, by_token) + self.answer_bias)
        columns = [
            text.tokens.by_answer(by_token.astype(np.float32)),
            text.tokens.spans_above(by_token, self.token_threshold, self.span_calibration.apply),
            by_answer,
            by_answer >= self.probability_threshold,
        ]
        return pl.DataFrame(dict(zip(SPAN_RATINGS, columns, strict=True)), SPAN_RATINGS)


def stack_input(name: str, text: AnswerText, logits: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return each token's value of one input, on the scale on which a rule weights it."""
    return softly_bounded(logits[name]) if name in logits else text.input(name)


def stacked(
    weights: Mapping[str, float], bias: float, text: AnswerText, logits: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return each token's probability before smoothing."""
    terms = (weight * stack_input(name, text, logits) for name, weight in weights.items())
    return sigmoid(sum(terms, np.full(len(text.tokens.ranges), bias)))


def peaks(text: AnswerText, fused: np.ndarray, smoothed: np.ndarray) -> np.ndarray:
    """Return the logit of each answer's top token before and after smoothing, as (2, answer)."""
    return logits_of(
        np.array([text.tokens.highest(each, if_empty=0) for each in (fused, smoothed)])
    )


@dataclass(frozen=True)
class SpanModel:
    """A rule together with the token probes that it reads."""

    rule: SpanRule
    probes: list[SavedProbes]

    @classmethod
    def of(cls, rule: SpanRule, probes: Iterable[SavedProbes]) -> "SpanModel":
        return cls(rule, probes_named(probes, rule.weights))

    @classmethod
    def of_run(cls, manifest: Manifest, run: ProbeRun) -> "SpanModel":
        stored = run.read_file(run.spec.blocks.index(SPAN_BLOCK), RULE_FILE)
        return cls.of(SpanRule.model_validate_json(stored), saved_probes(manifest, run))

    @property
    def sites(self) -> Sites:
        """The arrays that it reads, each with its layers."""
        blocks = (probe.group.block for probe in self.probes)
        return united(*({block.array: block.layers} for block in blocks))

    def rate(self, answers: pl.DataFrame, read: ActivationReader) -> pl.DataFrame:
        """Return the `SPAN_RATINGS` of answers with the `ANSWER_COLUMNS` and these activations."""
        text, logits = AnswerText(answers), {}
        for probe in self.probes:
            is_sequence = probe.group.block.kind == SEQUENCE_PROBE
            others = (text.traits, text.tokens.is_first) if is_sequence else ()
            logits[probe.group.names[0]] = probe.logits(read, *others)[0].numpy()
        return self.rule.rate(text, logits)

    def rate_stored(self, parts: Iterable[ShardAnswers]) -> pl.DataFrame:
        """Return the `rows` of some parts, followed by their ratings."""
        return pl.concat(part.rows.hstack(self.rate(part.table(), part.read)) for part in parts)
