"""A caller's questions and answers, as the rows that prompts are made from."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from probestack.errors import DataError
from probestack.extract.questions.cells import tidied

Texts = str | Iterable[str]
Contexts = str | Iterable[str | None] | None


def as_rows(
    questions: Texts, contexts: Contexts, responses: Texts | None, need_questions: bool
) -> pl.DataFrame:
    """Tidied, as a question file's are. One context serves all the questions."""
    asked = _column("question", questions)
    if need_questions and (blank := (asked == "").arg_true()).len():
        raise DataError(f"Question {blank[0] + 1} is empty.")
    if contexts is None or isinstance(contexts, str):
        contexts = [contexts] * len(asked)
    columns = [
        _column("context", contexts, optional=True),
        _column(
            "response", [None] * len(asked) if responses is None else responses, responses is None
        ),
    ]
    for column in columns:
        if len(column) != len(asked):
            raise DataError(
                f"Expected one {column.name} for each of the {len(asked):,} questions, "
                f"not {len(column):,}."
            )
    return pl.DataFrame([asked, *columns]).with_row_index("id", offset=1)


def _column(name: str, texts: Any, optional: bool = False) -> pl.Series:
    is_many = isinstance(texts, Iterable) and not isinstance(texts, str)
    items: list[Any] = list(texts) if is_many else [texts]
    for number, item in enumerate(items, 1):
        if not (isinstance(item, str) or (optional and item is None)):
            raise DataError(f"Expected {name} {number} as text, not {item!r:.60}.")
    try:
        return pl.Series(name, [text and tidied(text) for text in items], pl.String)
    except UnicodeEncodeError as error:
        raise DataError(f"The {name} {error.object!r:.60} is not valid Unicode.") from None
