"""Explain why a probe run has no rows in a split."""

from collections.abc import Mapping
from typing import Any

import polars as pl

# With this many questions and the default shares, chance alone rarely leaves a split empty.
_ENOUGH_QUESTIONS = 30


def why_empty(
    split: str, selected: pl.DataFrame, stored: pl.Series, settings: Mapping[str, Any]
) -> str:
    """Return a clause that says that the split is empty, why, and what to do about it.

    `selected` holds the `group` and `split` of the rows that met the run's condition. `stored`
    holds the splits of all rows in the stores. `settings` has `where` and `resplit_seed`.
    """
    return f"the {split} split is empty, because {_cause(split, selected, stored, settings)}"


def _cause(
    split: str, selected: pl.DataFrame, stored: pl.Series, settings: Mapping[str, Any]
) -> str:
    where, is_resplit = settings["where"], settings["resplit_seed"] is not None
    if split in selected["split"]:
        return (
            "each of its questions is also in a later split, and is kept only there; give the "
            "splits different questions, or draw new splits with --resplit-seed"
        )
    if where and not is_resplit and split in stored:
        return f"none of its rows meets the condition {where!r}; change --where"
    share = "--test-share" if split == "test" else "--validation-share"
    if split == "train":
        options = "`splits` (--splits) and any split column include train"
    else:
        options = f"{share} is above 0 and that `splits` (--splits) includes {split}"
    if (n_questions := selected["group"].n_unique()) >= _ENOUGH_QUESTIONS:
        return (
            f"the extraction put no question in it; check that {options}, or draw new splits with "
            "--resplit-seed"
        )
    rows = f"the rows{f' that meet the condition {where!r}' if where else ''}"
    questions = f"only {n_questions} distinct question{'s' * (n_questions != 1)}"
    repeats = ", and the repeats of a question stay in one split" * (len(selected) > n_questions)
    check = "" if is_resplit else f", and check that {options}"
    return f"{rows} hold {questions}{repeats}; add other questions{check}"
