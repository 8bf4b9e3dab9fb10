"""Other ways to find spans, compared on the held-out scores of training and validation answers.

    python benchmarks/span_variants.py STORE [--without-source STORE]

STORE gets a default run. The second store has the same answers, read without their sources.
No test row is read. Every way gets its own smoothing and threshold.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

from probestack import metrics
from probestack.methods.features import probe_names
from probestack.methods.spans.characters import TrueCharacters
from probestack.methods.spans.text import NEW_PHRASES, TOKEN_PROBABILITIES, AnswerText
from probestack.sites import TOKENS
from probestack.store.reader import current_run
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import HELD_OUT_FILE
from probestack.train import train_probes
from probestack.train.spans import fusion
from probestack.train.spans.buffers import FoldProbes, LabelledTokens, TokenFit, TokenSource
from probestack.train.spans.linear import fit_linear
from probestack.train.spans.rows import IS_FUSED, SpanRows
from probestack.train.spans.sequence import fit_sequence

Logits = dict[str, np.ndarray]


@dataclass(frozen=True)
class HeldOut:
    """The answers that a run's fusion is fitted to."""

    rows: SpanRows

    @cached_property
    def text(self) -> AnswerText:
        return AnswerText(pl.concat(part.table() for part in self.rows.where(IS_FUSED)))

    def logits(self, kind: str) -> Logits:
        run = self.rows.run
        return {
            probe_names(run.block_metrics(n))[0]: run.read_table(n, HELD_OUT_FILE)[
                "logit"
            ].to_numpy()
            for n in run.block_numbers(kind=kind)
        }

    def states(self, snapshot: Snapshot) -> np.ndarray:
        """Read a store's states for the answers with these texts, at the sequence probe's site."""
        block, texts = self.rows.run.spec.blocks[0], ["question", "response"]
        every = snapshot.read(block.component, TOKENS, list(block.layers))[:, 0]
        by_answer = np.split(every, snapshot.answer_lengths.cumsum()[:-1])
        found = dict(zip(snapshot.samples.select(texts).collect().rows(), by_answer, strict=True))
        return np.concatenate([found[each] for each in self.text.answers[texts].rows()])

    def tokens(self, features: np.ndarray) -> LabelledTokens:
        """Label these features, without any traits of alignment."""
        tokens, answers = self.text.tokens, self.text.answers
        labels = (tokens.characters_in(answers["spans"]) > 0).astype(np.float32)
        folds, traits = (
            answers["fold"].to_numpy().repeat(tokens.lengths),
            np.zeros((len(labels), 1), int),
        )
        return LabelledTokens(
            *map(torch.from_numpy, (features, labels, folds, traits, tokens.is_first))
        )

    def fitted(
        self, fit: Callable[[TokenSource, TokenFit], FoldProbes], features: np.ndarray
    ) -> Logits:
        tokens = self.tokens(features)
        n_tokens, n_folds = len(features), 1 + int(tokens.folds.max())
        source = TokenSource(np.array([n_tokens]), features.shape[1], n_folds, lambda _: tokens)
        by_fold = fit(source, TokenFit(torch.device("cpu"))).logits(tokens)
        choices = by_fold[torch.arange(n_tokens), tokens.folds].T
        return {"fitted": min(choices, key=lambda each: log_loss(each, tokens.labels)).numpy()}

    def show(self, way: str, logits: Logits, fuse: bool = True) -> None:
        inputs = dict.fromkeys([*logits, *NEW_PHRASES, *TOKEN_PROBABILITIES], 0)
        rated = fusion.fit_rule(self.text, logits, inputs, fuse).rate(self.text, logits)
        both, found, true = TrueCharacters(self.text.answers).overlap(rated["found"]).sum(1)
        labels = self.text.answers["hallucinated"].to_numpy()
        auroc = metrics.auroc(rated["probability"].to_numpy(), labels)
        print(
            f"{way}: span F1 {2 * both / (found + true):.3f}, answer AUROC {auroc:.3f}", flush=True
        )


def with_span_loss(tokens: LabelledTokens, share: float) -> Logits:
    """Fit linear probes with a share of the loss on each span's highest token (Obeso et al. 2025).

    A span is a run of positive tokens. The negative ones are cut into runs of eight.
    """
    features = (tokens.features - tokens.features.mean(0)) / tokens.features.std(0)
    n_tokens, labels = len(features), tokens.labels
    starts = (
        tokens.is_first
        | (labels != labels.roll(1))
        | ((torch.arange(n_tokens) % 8 == 0) & (labels == 0))
    )
    runs, n_folds = starts.cumsum(0) - 1, 1 + int(tokens.folds.max())
    is_used = (tokens.folds[:, None] != torch.arange(n_folds)).float()
    probes = torch.nn.Linear(features.shape[1], n_folds)
    torch.nn.init.zeros_(probes.weight)
    optimizer = torch.optim.LBFGS(probes.parameters(), max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        logits = probes(features)
        highest = logits[starts].scatter_reduce(0, runs[:, None].expand_as(logits), logits, "amax")
        by_token = log_loss(logits, labels[:, None].expand_as(logits), is_used)
        by_run = log_loss(highest, labels[starts, None].expand_as(highest), is_used[starts])
        total = (
            (1 - share) * by_token
            + share * by_run
            + 0.004 / 2 * probes.weight.square().sum(1).mean()
        )
        total.backward()
        return total

    optimizer.step(loss)
    return {"fitted": probes(features)[torch.arange(n_tokens), tokens.folds].detach().numpy()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--without-source")
    given = parser.parse_args()
    name, snapshot = train_probes(given.store, workers=1), Snapshot.open(given.store)
    held = HeldOut(SpanRows.of([snapshot], current_run(snapshot, name)))
    linear, sequence, states = held.logits("token"), held.logits("sequence"), held.states(snapshot)
    held.show("the default", linear | sequence)
    held.show("without the sequence probe", linear)
    held.show("one linear probe", held.fitted(fit_linear, states), fuse=False)
    if given.without_source:
        change = states - held.states(Snapshot.open(given.without_source))
        both = held.fitted(fit_linear, np.hstack([states, change]))
        held.show("the same, with the change without the source", both, fuse=False)
        held.show("the default, with that probe too", linear | sequence | both)
        return
    for share in 0, 0.5:
        fitted = with_span_loss(held.tokens(states), share)
        held.show(f"the same, with {share:.0%} of the loss on highest tokens", fitted, fuse=False)
    held.show("without the alignment", linear | held.fitted(fit_sequence, states))
    scores = np.column_stack(list(linear.values()))
    held.show("a sequence model over the scores", linear | held.fitted(fit_sequence, scores))
    fusion.SMOOTHINGS[:] = [each for each in fusion.SMOOTHINGS if not each.sentence_share]
    held.show("without sentences", linear | sequence)


if __name__ == "__main__":
    main()
