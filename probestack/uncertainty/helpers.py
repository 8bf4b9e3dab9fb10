"""Run the helper models that compare two texts, and cache their outputs in the store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np
import polars as pl

from probestack.cluster.helper_runs import running_helper
from probestack.cluster.workers import Cluster
from probestack.config.labels import UncertaintyConfig
from probestack.errors import ModelError
from probestack.labels.judge import LocalJudge
from probestack.methods.rules import sigmoid
from probestack.models.helper import find_helper, helper_job
from probestack.models.pair_classifier import Pair, PairClassifier
from probestack.models.source import ModelSource
from probestack.store.derived import read_derived, saving_derived
from probestack.store.files import Files
from probestack.store.records import digest_of
from probestack.uncertainty.agreement import SUPPORT_PROMPT, support_prompt, unsupported_score
from probestack.uncertainty.base import PairScorer

_PAIRS_AT_ONCE = 512
_REPLY_TOKENS = 5
_SAVED = pl.Schema({"first": pl.String(), "second": pl.String(), "outputs": pl.List(pl.Float32)})


Predict = Callable[[Sequence[Pair]], np.ndarray]
"""Maps pairs of texts to an array of shape (pair, output)."""


@dataclass(frozen=True)
class HelperModel:
    """A model that scores pairs of texts. A worker loads its weights when the first pair comes."""

    source: ModelSource
    identity: dict[str, str]
    """What decides its outputs, such as the model's name and revision."""
    build: Callable[[ModelSource, int], Predict]
    """Makes the function that runs the model, on a worker with this many GPUs."""
    n_outputs: int = 1


def _nli(source: ModelSource) -> HelperModel:
    PairClassifier(source).require_nli("entailment", "contradiction")
    return HelperModel(source, source.identity, _nli_logits, n_outputs=3)


def _nli_logits(source: ModelSource, n_gpus: int) -> Predict:
    model = PairClassifier(source)
    order = [model.classes.get(name, -1) for name in ("contradiction", "neutral", "entailment")]

    def predict(pairs: Sequence[Pair]) -> np.ndarray:
        # A model without a neutral class gets one that never wins.
        lowest = np.finfo(np.float32).min
        return np.pad(model.logits(pairs), [(0, 0), (0, 1)], constant_values=lowest)[:, order]

    return predict


def _similarity(source: ModelSource) -> HelperModel:
    if (n_outputs := len(PairClassifier(source).classes)) != 1:
        raise ModelError(
            f"{source.name} is not a cross-encoder for similarity: it has {n_outputs} outputs, "
            "not one."
        )
    return HelperModel(source, source.identity, _similarities)


def _similarities(source: ModelSource, n_gpus: int) -> Predict:
    model = PairClassifier(source)
    return lambda pairs: sigmoid(model.logits(pairs))


def _judge(source: ModelSource) -> HelperModel:
    identity = source.identity | {"prompt": digest_of(SUPPORT_PROMPT)}
    return HelperModel(source, identity, _lack_of_support)


def _lack_of_support(source: ModelSource, n_gpus: int) -> Predict:
    judge = LocalJudge(source, _REPLY_TOKENS, n_gpus)

    def predict(pairs: Sequence[Pair]) -> np.ndarray:
        replies = judge(list(map(support_prompt, pairs)))
        return np.array([[unsupported_score(reply)] for reply in replies])

    return predict


_HELPER_MODELS = {
    "nli_model": (_nli, "cross-encoder/nli-deberta-v3-large"),
    "similarity_model": (_similarity, "cross-encoder/stsb-roberta-large"),
    "judge_model": (_judge, "Qwen/Qwen2.5-7B-Instruct"),
}


def find_helper_model(setting: str, config: UncertaintyConfig) -> HelperModel:
    """Find the helper model that `setting` names, or its default, without loading its weights."""
    make, default = _HELPER_MODELS[setting]
    return make(find_helper(getattr(config, setting) or default))


@contextmanager
def cached_scorer(
    files: Files, helper: HelperModel, cluster: Cluster | None, n_pairs: int
) -> Iterator[PairScorer]:
    """Yield a scorer that runs the model once on each distinct pair, and saves the outputs.

    `n_pairs` is about how many it will be asked for at once, which bounds the workers it can use.
    """
    name = f"pairs-{digest_of(helper.identity)}"
    saved = read_derived(files, name, _SAVED).iter_rows()
    cache = {(first, second): outputs for first, second, outputs in saved}

    def score_pairs(by_question: Sequence[Sequence[Pair]]) -> list[np.ndarray]:
        new = {pair for pairs in by_question for pair in pairs if pair not in cache}
        ordered = sorted(new, key=lambda pair: (len(pair[0]) + len(pair[1]), pair))
        batches = [ordered[n : n + _PAIRS_AT_ONCE] for n in range(0, len(ordered), _PAIRS_AT_ONCE)]
        for batch, outputs in zip(batches, predict(batches), strict=True):
            cache.update(zip(batch, outputs.astype(np.float32).tolist(), strict=True))
            save(pl.DataFrame([(*pair, cache[pair]) for pair in batch], _SAVED, orient="row"))
        return [
            np.array([cache[pair] for pair in pairs]).reshape(-1, helper.n_outputs)
            for pairs in by_question
        ]

    job = partial(helper_job, helper.source, helper.build)
    with (
        saving_derived(files, name) as save,
        running_helper(cluster, job, ceil(n_pairs / _PAIRS_AT_ONCE)) as predict,
    ):
        yield score_pairs
