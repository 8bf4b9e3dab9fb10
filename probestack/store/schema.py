"""The pinned columns of a store's tables."""

import polars as pl

KEY = ["id", "draw"]
ANSWER_KEY = [*KEY, "answer_digest"]
"""What labels and probe runs join on, so that they never attach to an answer they did not see."""

SAMPLES = pl.Schema(
    {
        "id": pl.String(),
        "draw": pl.Int32(),
        "question": pl.String(),
        "context": pl.String(),
        "references": pl.List(pl.String),
        "split": pl.String(),
        "group": pl.String(),
        "prompt_ids": pl.List(pl.Int32),
        "response": pl.String(),
        "response_ids": pl.List(pl.Int32),
        "response_tokens": pl.List(pl.String),
        "token_logprobs": pl.List(pl.Float32),
        "token_entropies": pl.List(pl.Float32),
        "finish_reason": pl.String(),
        "input_digest": pl.String(),
        "answer_digest": pl.String(),
    }
)
"""Followed by `input`, a struct of the question set's other columns."""

VERDICT = pl.Schema(
    {
        "hallucinated": pl.Boolean(),
        "abstained": pl.Boolean(),
        "score": pl.Float64(),
        "raw": pl.String(),
    }
)
JOINED_VERDICT = "hallucinated", "abstained"
"""The columns that a label set adds to the samples."""
LABELS = pl.Schema({**{name: SAMPLES[name] for name in ANSWER_KEY}, **VERDICT})

SCORES = pl.Schema(
    {
        **{name: SAMPLES[name] for name in ANSWER_KEY},
        "score": pl.Float64(),
        "helper_passes": pl.Int32(),
    }
)

SITE = pl.Schema(
    {
        "kind": pl.String(),
        "component": pl.String(),
        "position": pl.String(),
        "layer": pl.Int32(),
        "head": pl.Int32(),
    }
)
METRICS = pl.Schema(
    {
        **SITE,
        "c": pl.Float64(),
        "converged": pl.Boolean(),
        "threshold": pl.Float64(),
        "one_class": pl.Boolean(),
        "validation_auroc": pl.Float64(),
        "validation_macro_f1": pl.Float64(),
        "test_auroc": pl.Float64(),
        "test_macro_f1": pl.Float64(),
    }
)
PREDICTIONS = pl.Schema({**SITE, "scores": pl.List(pl.Float32), "logits": pl.List(pl.Float32)})
"""`logits` is null in the blocks that release 1 wrote, and for out-of-fold scores."""
TOKEN_SCORES = ["token_logprobs", "token_entropies"]
RUN_ROWS = pl.Schema(
    {
        **{name: SAMPLES[name] for name in (*ANSWER_KEY, "group", "split")},
        "hallucinated": pl.Boolean(),
        "abstained": pl.Boolean(),
        "store": pl.Int32(),
        **{name: SAMPLES[name] for name in TOKEN_SCORES},
    }
)
"""The last three are null for the run's own rows. Another store's rows bring what is needed of
them, so that the run can be evaluated without that store."""


def conform(table: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    return table.select(schema.names()).cast(schema)
