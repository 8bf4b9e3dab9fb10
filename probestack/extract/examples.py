"""Choosing the solved examples of a few-shot prompt from the training rows."""

import re
from collections import Counter
from collections.abc import Sequence

import polars as pl

from probestack.errors import DataError
from probestack.store.manifest import Example


def solved_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Training rows with a reference, each question once, and none that is also held out."""
    only_in_train = (pl.col("split") == "train").all().over("group")
    solved = rows.filter(only_in_train & (pl.col("references").list.len() > 0))
    return solved.unique("group", keep="first", maintain_order=True)


def first_examples(rows: pl.DataFrame, shots: int) -> tuple[Example, ...]:
    chosen = solved_rows(rows).head(shots) if shots else rows.clear()
    if len(chosen) < shots:
        raise DataError(
            f"The prompt needs {shots} solved examples, and there are only {len(chosen)} training "
            "rows with a reference; lower --shots."
        )
    return tuple(
        Example(
            question=row["question"],
            answer=typical_reference(row["references"]),
            context=row["context"],
            group=row["group"],
        )
        for row in chosen.iter_rows(named=True)
    )


def typical_reference(references: Sequence[str]) -> str:
    """The first of a few. Of many, the one whose words the others share most.

    Long alias lists, such as TriviaQA's, come in no order and may begin with an emoji or a typo.
    """
    if len(references) <= 3:
        return references[0]
    words = [set(re.findall(r"\w+", reference.lower())) for reference in references]
    counts = Counter(word for reference in words for word in reference)
    scores = [sum(counts[word] for word in own) / max(1, len(own)) for own in words]
    return references[scores.index(max(scores))]
