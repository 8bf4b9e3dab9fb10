"""Define the columns of a store's tables, and their types."""

import polars as pl

KEY = ["id", "draw"]
ANSWER_KEY = [*KEY, "answer_digest"]
"""The join key of labels and probe runs. With it they never attach to a changed answer."""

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
"""The fixed columns of the samples. They are followed by `input`, a struct of the other columns."""

OPTIONAL_SAMPLES = pl.Schema(
    {
        "choices": pl.List(pl.String),
        "choice_probabilities": pl.List(pl.Float32),
        "messages": pl.List(pl.Struct({"role": pl.String, "content": pl.String})),
        "retokenized": pl.Boolean(),
        "token_ranges": pl.List(pl.Array(pl.Int32, 2)),
    }
)
"""The columns that a shard has only if they apply to its rows.

`retokenized` applies to answers that came from a server or from another store. `token_ranges`
applies to the task `long_form`, and has the start and end in `response` of each of `response_ids`.
"""
OPTIONAL_INPUTS = "choices", "messages"
"""The optional columns that come from the questions. Like a context, they are part of a prompt."""

VERDICT = pl.Schema(
    {
        "hallucinated": pl.Boolean(),
        "abstained": pl.Boolean(),
        "score": pl.Float64(),
        "raw": pl.String(),
    }
)
LABELS = pl.Schema({**{name: SAMPLES[name] for name in ANSWER_KEY}, **VERDICT})
SPANS = pl.List(pl.Struct({"start": pl.Int32, "end": pl.Int32}))
"""The unsupported parts of a response, in order and without overlap.

`start` and `end` count code points of `response`, and the end is excluded. The list is empty for
an answer that was labelled as clean, and null for one that was not labelled.
"""
SPAN_LABELS = pl.Schema({**LABELS, "spans": SPANS})
"""The columns of a label set that marks spans. An answer with a span is `hallucinated`."""
JOINED_VERDICT = "hallucinated", "abstained", "spans"
"""The columns that a label set adds to the samples, as far as it has them."""
VERDICT_COLUMNS = pl.selectors.by_name(JOINED_VERDICT, require_all=False)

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
        "validation_accuracy": pl.Float64(),
        "test_accuracy": pl.Float64(),
        "validation_r2": pl.Float64(),
        "test_r2": pl.Float64(),
        "validation_correlation": pl.Float64(),
        "test_correlation": pl.Float64(),
    }
)
PREDICTIONS = pl.Schema({**SITE, "scores": pl.List(pl.Float32), "logits": pl.List(pl.Float32)})
"""The scores of each probe. `logits` is null in release 1's blocks, and for out-of-fold scores."""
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
"""The rows that a probe run saw.

The last three columns are null for the rows of the run's own store. Rows from another store carry
their token scores along, so that the run can be evaluated without that store.
"""
TARGET_ROWS = pl.Schema({"target": pl.String(), "target_value": pl.Float64()})
"""The columns that a run with a target adds to its rows.

`target` is the value as text. `target_value` is the number or the index of the class, and is null
for a row that the run does not use.
"""


def conform(table: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Select the columns of a schema, in its order and with its types."""
    return table.select(schema.names()).cast(schema)


def conform_labels(table: pl.DataFrame) -> pl.DataFrame:
    """Select the columns of a label set, with `spans` if the table has that column."""
    return conform(table, SPAN_LABELS if "spans" in table.columns else LABELS)


def optional_inputs(table: pl.DataFrame) -> list[str]:
    """Name those of the `OPTIONAL_INPUTS` that some row of a table has."""
    return [name for name in OPTIONAL_INPUTS if name in table.columns and table[name].count()]


def with_optional_inputs(table: pl.DataFrame) -> pl.DataFrame:
    """Add, as nulls, those of the `OPTIONAL_INPUTS` that a table lacks."""
    absent = (name for name in OPTIONAL_INPUTS if name not in table.columns)
    return table.with_columns(pl.lit(None, OPTIONAL_SAMPLES[name]).alias(name) for name in absent)


def conform_samples(table: pl.DataFrame) -> pl.DataFrame:
    """Select the fixed columns of the samples, and those optional ones that the table has."""
    present = {name: dtype for name, dtype in OPTIONAL_SAMPLES.items() if name in table.columns}
    return conform(table, pl.Schema({**SAMPLES, **present}))
