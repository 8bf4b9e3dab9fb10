"""Open the rows of a span run on a worker, shard by shard, and tabulate its blocks' results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from probestack import metrics
from probestack.methods.rules import sigmoid
from probestack.methods.spans.signals import ShardAnswers, by_shard
from probestack.store import schema
from probestack.store.manifest import Manifest
from probestack.store.runs import ProbeRun, by_store
from probestack.store.snapshot import Snapshot
from probestack.train.spans.folds import TEST_FOLD, span_folds

MAX_FUSED_TOKENS = 2**20
"""The fusion has a few dozen parameters, so it is fitted to about this many tokens at most."""

IS_TRAINED = pl.col("fold") != TEST_FOLD
IS_FUSED = pl.col("is_fused")

BlockResult = tuple[pl.DataFrame, dict[str, bytes | pl.DataFrame]]
"""What a block commits: its row of metrics and predictions, and its other files by name."""


@dataclass(frozen=True)
class SpanRows:
    """The rows of a span run, in the shards of its stores."""

    manifest: Manifest
    run: ProbeRun
    parts: list[ShardAnswers]
    """Their `rows` have each answer's `number` in the run, `spans`, `fold` and `n_tokens`, and say
    whether it `is_fused`: whether the fusion is fitted to it."""

    @classmethod
    def of(cls, snapshots: Sequence[Snapshot], run: ProbeRun) -> "SpanRows":
        rows = run.rows.select(*schema.ANSWER_KEY, "store", "group", "spans", "hallucinated")
        rows = rows.with_row_index("number").with_columns(
            fold=span_folds(run.rows, run.spec.settings)
        )
        stores = zip(snapshots, by_store(rows, len(snapshots)), strict=True)
        parts = [
            _with_lengths(part) for snapshot, own in stores for part in by_shard(snapshot, own)
        ]
        is_fused = _fused(pl.concat(part.rows for part in parts).sort("number"), run)
        parts = [
            replace(part, rows=part.rows.with_columns(is_fused=is_fused[part.rows["number"]]))
            for part in parts
        ]
        return cls(snapshots[0].manifest, run, parts)

    def where(self, condition: pl.Expr) -> list[ShardAnswers]:
        """Return the parts that have rows which meet a condition, with only those rows."""
        parts = (replace(part, rows=part.rows.filter(condition)) for part in self.parts)
        return [part for part in parts if len(part.rows)]

    def results(
        self, logits: np.ndarray, held_out: np.ndarray, details: dict[str, Any]
    ) -> pl.DataFrame:
        """Return a block's row of metrics and predictions, from its logits for whole answers.

        `logits` are in the order of the run's rows, and `held_out` in that of the fused parts.
        """
        test, labels = self.run.places_in("test"), self.run.labels
        fused = pl.concat(part.rows for part in self.where(IS_FUSED))["hallucinated"].to_numpy()
        columns = {
            "scores": sigmoid(logits)[None].astype(np.float32),
            "logits": logits[None].astype(np.float32),
            "validation_auroc": metrics.auroc(held_out[None], fused),
            "test_auroc": metrics.auroc(logits[None, test], labels[test]),
        }
        return pl.DataFrame(dict.fromkeys(schema.METRICS) | details | columns)


def _with_lengths(part: ShardAnswers) -> ShardAnswers:
    snapshot, places = part.snapshot, part.rows["place"].to_numpy()
    lengths = snapshot.answer_lengths[places // snapshot.array_stride]
    return replace(part, rows=part.rows.with_columns(n_tokens=lengths))


def _fused(rows: pl.DataFrame, run: ProbeRun) -> pl.Series:
    """Draw the same share of the answers with and without spans, if there are too many tokens."""
    share = MAX_FUSED_TOKENS / max(1, rows.filter(IS_TRAINED)["n_tokens"].sum())
    draws = np.random.default_rng(abs(run.spec.settings["seed"])).permutation(len(rows))
    kind = IS_TRAINED, "hallucinated"
    is_drawn = pl.col("draw_order").rank().over(*kind) - 1 < share * pl.len().over(*kind)
    return rows.with_columns(draw_order=draws).select(IS_TRAINED & is_drawn).to_series()
