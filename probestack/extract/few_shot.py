"""Take a prompt's solved examples from the training rows."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import polars as pl

from probestack.errors import DataError
from probestack.models.turns import LETTERS
from probestack.store.recipe import Example
from probestack.store.schema import with_optional_inputs


def _solved_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Return one training row with a reference for each question that is not also held out."""
    only_in_train = (pl.col("split") == "train").all().over("group")
    solved = rows.filter(only_in_train & (pl.col("references").list.len() > 0))
    return solved.unique("group", keep="first", maintain_order=True)


def first_examples(rows: pl.DataFrame, shots: int, task: str) -> tuple[Example, ...]:
    """Return the first solved training rows as few-shot examples."""
    chosen = _solved_rows(rows).head(shots) if shots else rows.clear()
    if len(chosen) < shots:
        raise DataError(
            f"The prompt needs {shots} solved examples, and there are only {len(chosen)} training "
            "rows with a reference; lower --shots."
        )
    return tuple(
        Example(
            question=row["question"],
            answer=_right_letter(row)
            if task == "multiple_choice"
            else typical_reference(row["references"]),
            context=row["context"],
            group=row["group"],
            choices=row["choices"],
            messages=row["messages"],
        )
        for row in with_optional_inputs(chosen).iter_rows(named=True)
    )


def _right_letter(row: dict[str, Any]) -> str:
    """Return the letter of a row's right choice, or its reference if that is none of them."""
    by_letter = zip(LETTERS, row["choices"] or (), strict=False)
    right = (letter for letter, choice in by_letter if choice in row["references"])
    return next(right, row["references"][0])


def typical_reference(references: Sequence[str]) -> str:
    """Return the first of a few references, or of many the one that shares the most words.

    Long alias lists, such as TriviaQA's, come in no order and may begin with an emoji or a typo.
    """
    if len(references) <= 3:
        return references[0]
    words = [set(re.findall(r"\w+", reference.lower())) for reference in references]
    counts = Counter(word for reference in words for word in reference)
    scores = [sum(counts[word] for word in own) / max(1, len(own)) for own in words]
    return references[scores.index(max(scores))]
