"""Train the probe of one block of a span run, and score the run's answers with it."""

from dataclasses import dataclass
from math import prod

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from probestack.methods.features import block_features, layer_shape
from probestack.methods.probe_kinds import SEQUENCE_PROBE, TOKEN_PROBE
from probestack.methods.spans.signals import ShardAnswers
from probestack.methods.spans.text import AnswerText
from probestack.methods.spans.tokens import AnswerTokens
from probestack.store.run_specs import ProbeBlock
from probestack.store.runs import WEIGHTS_FILE, weights_file
from probestack.store.span_runs import HELD_OUT_FILE
from probestack.train.kinds import diverged
from probestack.train.spans.buffers import FoldProbes, LabelledTokens, TokenFit, TokenSource
from probestack.train.spans.folds import TEST_FOLD
from probestack.train.spans.linear import fit_linear
from probestack.train.spans.rows import IS_TRAINED, BlockResult, SpanRows
from probestack.train.spans.sequence import fit_sequence

_FITS = {TOKEN_PROBE: fit_linear, SEQUENCE_PROBE: fit_sequence}

# A probe alone scores an answer by its highest logit, after smoothing over this many tokens.
_SIGMA = 2
_LOGIT_OF_NO_TOKENS = -20


def train_token_probe(rows: SpanRows, number: int) -> BlockResult:
    """Fit a block's probe without each fold, and choose its C by the loss on held-out tokens."""
    block = rows.run.spec.probe_blocks[number]
    read = _TokenReader(block, layer_shape(rows.manifest.model, block))
    probes = _fit(rows, read)
    scored = [_score(probes, part, *read(part)) for part in rows.parts]
    losses = np.nan_to_num(np.sum([each.losses for each in scored], 0), nan=np.inf, posinf=np.inf)
    if not np.isfinite(losses[best := int(losses.argmin())]):
        raise diverged(block)
    logits = np.empty(len(rows.run.rows))
    for part, each in zip(rows.parts, scored, strict=True):
        logits[part.rows["number"]] = each.answers[best]
    by_answer = np.concatenate([each.held_out_answers[best] for each in scored])
    by_token = np.concatenate([each.held_out_tokens[best] for each in scored])
    site = block.model_dump(exclude={"layers"}) | {"layer": block.layers[-1]}
    weights = {name: each[None].numpy() for name, each in probes.weights(best).items()}
    return rows.results(logits, by_answer, site | {"c": probes.c_values[best]}), {
        WEIGHTS_FILE: weights_file(weights),
        HELD_OUT_FILE: pl.DataFrame({"logit": by_token}),
    }


@dataclass(frozen=True)
class _TokenReader:
    """A function that reads the inputs of a block's probe for some answers."""

    block: ProbeBlock
    shape: tuple[int, ...]

    def __call__(self, part: ShardAnswers) -> tuple[AnswerTokens, LabelledTokens]:
        text = AnswerText(part.table())
        tokens, is_sequence = text.tokens, self.block.kind == SEQUENCE_PROBE
        return tokens, LabelledTokens(
            torch.from_numpy(block_features(part.read, self.block, self.shape)[0]).flatten(1),
            torch.from_numpy(tokens.characters_in(part.rows["spans"]) > 0).float(),
            torch.from_numpy(part.rows["fold"].to_numpy().repeat(tokens.lengths)),
            torch.from_numpy(text.traits) if is_sequence else torch.empty(len(tokens.ranges), 0),
            torch.from_numpy(tokens.is_first),
        )


def _fit(rows: SpanRows, read: _TokenReader) -> FoldProbes:
    trained, settings = rows.where(IS_TRAINED), rows.run.spec.settings
    source = TokenSource(
        sizes=np.array([part.rows["n_tokens"].sum() for part in trained]),
        width=len(read.block.layers) * prod(read.shape),
        n_folds=1 + max(int(part.rows["fold"].to_numpy().max()) for part in trained),
        read=lambda number: read(trained[number])[1],
    )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tuning = {key: settings[key] for key in ("c_values", "epochs", "learning_rate")}
    return _FITS[read.block.kind](source, TokenFit(device, abs(settings["seed"]), **tuning))


@dataclass(frozen=True)
class _Scored:
    """The logits of one part's answers and tokens. The first axis of each is the choice of C."""

    losses: np.ndarray
    answers: np.ndarray
    held_out_answers: np.ndarray
    """Like `held_out_tokens`, this covers only the answers that the fusion is fitted to."""
    held_out_tokens: np.ndarray


def _score(
    probes: FoldProbes, part: ShardAnswers, tokens: AnswerTokens, labelled: LabelledTokens
) -> _Scored:
    by_fold = probes.logits(labelled)
    held_out = by_fold[torch.arange(len(by_fold)), labelled.folds].T
    labels = labelled.labels.expand_as(held_out)
    losses = binary_cross_entropy_with_logits(held_out, labels, reduction="none")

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
