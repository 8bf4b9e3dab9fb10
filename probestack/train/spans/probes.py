"""Train the token probe of one block, and choose its penalty by the loss on held-out tokens."""

from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from probestack.errors import ConfigError
from probestack.methods.features import block_features, layer_shape
from probestack.methods.spans.signals import ShardAnswers
from probestack.methods.spans.tokens import AnswerTokens
from probestack.store.run_specs import ProbeBlock
from probestack.store.runs import WEIGHTS_FILE, weights_file
from probestack.store.span_runs import HELD_OUT_FILE
from probestack.train.spans.folds import TEST_FOLD
from probestack.train.spans.rows import IS_TRAINED, BlockResult, SpanRows
from probestack.train.spans.solver import LabelledTokens, TokenFit, TokenSource, fit_tokens

PENALTIES = 0.5, 0.1, 0.02, 0.004, 0.0005

# A probe alone scores an answer by its highest token, after smoothing over this many tokens.
_SIGMA = 4
_LOGIT_OF_NO_TOKENS = -20


def train_token_probe(rows: SpanRows, number: int) -> BlockResult:
    """Fit a block's probe. It is the mean of those that were fitted without each fold."""
    block, settings = rows.run.spec.probe_blocks[number], rows.run.spec.settings
    shape, trained = layer_shape(rows.manifest.model, block), rows.where(IS_TRAINED)
    reader = _Reader(block, shape)
    sizes = np.array([part.rows["n_tokens"].sum() for part in trained])
    c_values = settings["c_values"] or [1 / (penalty * sizes.sum()) for penalty in PENALTIES]
    fit = TokenFit(
        n_folds=1 + max(part.rows["fold"].to_numpy().max() for part in trained),
        penalties=[1 / (c * sizes.sum()) for c in c_values],
        seed=abs(settings["seed"]),
        epochs=settings["epochs"],
        learning_rate=settings["learning_rate"],
    )
    source = TokenSource(sizes, len(block.layers) * prod(shape), lambda n: reader(trained[n])[1])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    directions, biases = (each.cpu() for each in fit_tokens(source, fit, device))

    scored = list(map(partial(_score, reader, directions, biases), rows.parts))
    losses = np.nan_to_num(sum(each.losses for each in scored), nan=np.inf)
    if not np.isfinite(losses[best := int(losses.argmin())]):
        raise ConfigError(
            f"The token probes of {block.array} diverged to infinite or undefined values; "
            "use a less extreme --c-values or --learning-rate."
        )
    logits = np.empty(len(rows.run.rows))
    for part, each in zip(rows.parts, scored, strict=True):
        logits[part.rows["number"]] = each.answers[best]
    held_out = np.concatenate([each.held_out_answers[best] for each in scored])
    details = block.model_dump(exclude={"layers"}) | {
        "layer": block.layers[-1],
        "c": c_values[best],
    }
    weights = {"direction": directions[None, ..., best], "bias": biases[None, :, best]}
    by_token = np.concatenate([each.held_out_tokens[best] for each in scored])
    return rows.results(logits, held_out, details), {
        WEIGHTS_FILE: weights_file({name: each.mean(-1).numpy() for name, each in weights.items()}),
        HELD_OUT_FILE: pl.DataFrame({"logit": by_token}),
    }


@dataclass(frozen=True)
class _Reader:
    """A function that reads the features of a block's probe for some answers."""

    block: ProbeBlock
    shape: tuple[int, ...]

    def __call__(self, part: ShardAnswers) -> tuple[AnswerTokens, LabelledTokens]:
        tokens = AnswerTokens.of(part.table())
        features = block_features(part.read, self.block, self.shape)[0]
        return tokens, LabelledTokens(
            torch.from_numpy(features).flatten(1),
            torch.from_numpy(tokens.characters_in(part.rows["spans"]) > 0).float(),
            torch.from_numpy(part.rows["fold"].to_numpy().repeat(tokens.lengths)),
        )


@dataclass(frozen=True)
class _Scored:
    """The logits of one part's answers and tokens. The first axis of each array is the penalty."""

    losses: np.ndarray
    answers: np.ndarray
    held_out_answers: np.ndarray
    """Like `held_out_tokens`, this covers only the answers that the fusion is fitted to."""
    held_out_tokens: np.ndarray


def _score(reader: _Reader, directions: Tensor, biases: Tensor, part: ShardAnswers) -> _Scored:
    tokens, labelled = reader(part)
    by_fold = torch.tensordot(labelled.features, directions, 1) + biases  # (token, fold, penalty)
    held_out = by_fold[torch.arange(len(by_fold)), labelled.folds].T
    losses = binary_cross_entropy_with_logits(
        held_out, labelled.labels.expand_as(held_out), reduction="none"
    )

    def of_answers(logits: Tensor) -> np.ndarray:
        smoothed = (tokens.smoothed(each, _SIGMA) for each in logits.numpy())
        return np.array([tokens.highest(each, _LOGIT_OF_NO_TOKENS) for each in smoothed])

    is_fused = part.rows["is_fused"].to_numpy()
    return _Scored(
        losses[:, labelled.folds != TEST_FOLD].double().sum(1).numpy(),
        of_answers(by_fold.mean(1).T),
        of_answers(held_out)[:, is_fused],
        held_out.numpy()[:, is_fused.repeat(tokens.lengths)],
    )
