"""Tabulate multiple-choice answers by letter, so that a bias towards a position shows."""

from string import ascii_uppercase

import polars as pl

from probestack.evaluate.table import ResultTable
from probestack.store import schema
from probestack.store.labels import find_label_set
from probestack.store.snapshot import Snapshot

_LABELLER = "choice"
_COLUMNS = {
    "Letter": "{letter}",
    "Rows where it is right": "{rows:,}",
    "Accuracy on them": "{accuracy:.1%}",
    "Times picked": "{picked:,}",
    "Share of picks": "{picked_share:.1%}",
    "Mean probability": "{probability:.1%}",
}


def letter_table(snapshot: Snapshot) -> ResultTable | None:
    """Return the table, or None unless the model saw choices and `choice` read its answers."""
    if not snapshot.manifest.recipe.prompt.shows_choices:
        return None
    labels = find_label_set(snapshot.files, _LABELLER)
    if labels is None or labels.labeller["name"] != _LABELLER or not snapshot.shards:
        return None
    rows = (
        snapshot.main_samples.join(labels.table.lazy(), schema.ANSWER_KEY, "left")
        .select("references", "choices", "choice_probabilities", "hallucinated", "raw")
        .collect()
    )
    letters = list(ascii_uppercase[: rows.select(pl.col("choices").list.len().max()).item()])
    data = pl.concat(_of_letter(rows, index, letter) for index, letter in enumerate(letters))
    n_picked = int(data["picked"].sum())
    data = data.with_columns(picked_share=pl.col("picked") / n_picked if n_picked else None)
    note = (
        f"Of the {len(rows):,} answers in all splits, {n_picked:,} pick one choice. Accuracy is "
        "over those with a verdict."
    )
    return ResultTable("letters", "Accuracy by the right letter", data, _COLUMNS, note)


def _of_letter(rows: pl.DataFrame, index: int, letter: str) -> pl.DataFrame:
    choice = pl.col("choices").list.get(index, null_on_oob=True)
    is_right = choice.is_in(pl.col("references"))
    probabilities = pl.col("choice_probabilities")
    # A row with fewer choices gives this letter no probability, so the means add up to one.
    probability = probabilities.list.get(index, null_on_oob=True).fill_null(0)
    return rows.select(
        letter=pl.lit(letter),
        rows=is_right.sum(),
        accuracy=(~pl.col("hallucinated")).filter(is_right).mean(),
        # The labeller keeps the letter that it read as its verdict's `raw`.
        picked=(pl.col("raw") == letter).sum(),
        probability=probability.filter(probabilities.is_not_null()).mean(),
    )
