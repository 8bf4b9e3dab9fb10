"""Helper models. Each reads a distinct pair of texts once, and its outputs stay in the store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import polars as pl

from probestack.config.extract import ModelConfig
from probestack.config.labels import UncertaintyConfig
from probestack.errors import ModelError
from probestack.labels.judge import LocalJudge
from probestack.models.pair_classifier import Pair, PairClassifier
from probestack.models.source import ModelSource, find_model
from probestack.store.derived import read_derived, saving_derived
from probestack.store.files import Files
from probestack.store.records import digest_of
from probestack.uncertainty.agreement import SUPPORT_PROMPT, doubt_in, support_prompt
from probestack.uncertainty.base import Ask

_PAIRS_AT_ONCE = 512
_REPLY_TOKENS = 5
_SAVED = pl.Schema({"first": pl.String(), "second": pl.String(), "outputs": pl.List(pl.Float32)})


@dataclass(frozen=True)
class Helper:
    """Its weights are loaded at the first pair."""

    identity: dict[str, str]
    read: Callable[[Sequence[Pair]], np.ndarray]
    """To (pair, output)."""
    n_outputs: int = 1


def _nli(source: ModelSource) -> Helper:
    model = PairClassifier(source)
    model.require_nli("entailment", "contradiction")
    order = [model.classes.get(name, -1) for name in ("contradiction", "neutral", "entailment")]

    def read(pairs: Sequence[Pair]) -> np.ndarray:
        # A model without a neutral class gets one that never wins.
        never = np.finfo(np.float32).min
        return np.pad(model.logits(pairs), [(0, 0), (0, 1)], constant_values=never)[:, order]

    return Helper(source.identity, read, n_outputs=3)


def _similarity(source: ModelSource) -> Helper:
    if len((model := PairClassifier(source)).classes) != 1:
        raise ModelError(
            f"{source.name} is no cross-encoder of similarity: it has {len(model.classes)} "
            "outputs, not one."
        )
    return Helper(source.identity, lambda pairs: np.exp(-np.logaddexp(0, -model.logits(pairs))))


def _judge(source: ModelSource) -> Helper:
    judge = LocalJudge(source, _REPLY_TOKENS)

    def read(pairs: Sequence[Pair]) -> np.ndarray:
        return np.array([[doubt_in(reply)] for reply in judge(list(map(support_prompt, pairs)))])

    return Helper(source.identity | {"prompt": digest_of(SUPPORT_PROMPT)}, read)


_HELPERS = {
    "nli_model": (_nli, "cross-encoder/nli-deberta-v3-large"),
    "similarity_model": (_similarity, "cross-encoder/stsb-roberta-large"),
    "judge_model": (_judge, "Qwen/Qwen2.5-7B-Instruct"),
}


def find_helper(setting: str, config: UncertaintyConfig) -> Helper:
    make, default = _HELPERS[setting]
    return make(find_model(ModelConfig(name=getattr(config, setting) or default), None))


@contextmanager
def remembering(files: Files, helper: Helper) -> Iterator[Ask]:
    name = f"pairs-{digest_of(helper.identity)}"
    saved = read_derived(files, name, _SAVED).iter_rows()
    known = {(first, second): outputs for first, second, outputs in saved}

    def ask(by_question: Sequence[Sequence[Pair]]) -> list[np.ndarray]:
        new = {pair for pairs in by_question for pair in pairs if pair not in known}
        ordered = sorted(new, key=lambda pair: (len(pair[0]) + len(pair[1]), pair))
        for start in range(0, len(ordered), _PAIRS_AT_ONCE):
            some = ordered[start : start + _PAIRS_AT_ONCE]
            outputs = helper.read(some).astype(np.float32).tolist()
            known.update(zip(some, outputs, strict=True))
            save(pl.DataFrame([(*pair, known[pair]) for pair in some], _SAVED, orient="row"))
        return [
            np.array([known[pair] for pair in pairs]).reshape(-1, helper.n_outputs)
            for pairs in by_question
        ]

    with saving_derived(files, name) as save:
        yield ask
