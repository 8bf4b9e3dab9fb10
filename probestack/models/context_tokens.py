"""Find the tokens of a prompt that an answer should rest on."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import polars as pl

from probestack.models.prompts import PROMPT_COLUMNS, PromptBuilder
from probestack.models.turns import turn
from probestack.store.schema import with_optional_inputs

# A letter takes the space before it into its token, and a digit often does not.
_STAND_INS = "abc", "123"


def context_ranges(
    prompts: PromptBuilder, rows: pl.DataFrame, prompt_ids: Sequence[Sequence[int]]
) -> list[range]:
    """Return the tokens of each row's context in its prompt.

    For a row without a context they are those of its own turns, or of its question.
    """
    fields = with_optional_inputs(rows)[PROMPT_COLUMNS].iter_rows(named=True)
    return [_context_range(prompts, row, ids) for row, ids in zip(fields, prompt_ids, strict=True)]


def _context_range(prompts: PromptBuilder, row: dict[str, Any], read: Sequence[int]) -> range:
    """Compare the prompt with others that have another context, which works for any tokenizer."""
    if not (row["context"] or row["question"]):
        return range(0)
    variants = [row, *(_with_stand_in(row, characters) for characters in _STAND_INS)]
    own, *others = prompts.encode([prompts.text(**each) for each in variants])
    start = max(_n_common(own, other) for other in others)
    stop = len(own) - max(_n_common(own[::-1], other[::-1]) for other in others)
    return range(start, stop) if own == list(read) else _moved(own[start:stop], read)


def _with_stand_in(row: dict[str, Any], characters: str) -> dict[str, Any]:
    """Put a character in the context's place that the context neither begins nor ends with."""
    first, *others = row["messages"] or [turn("user", row["question"])]
    text = (row["context"] or first["content"] + row["question"]).strip().casefold()
    stand_in = next(each for each in characters if each not in text[:1] + text[-1:])
    if row["context"]:
        return row | {"context": stand_in}
    return row | {"question": stand_in, "messages": [turn(first["role"], stand_in), *others]}


def _n_common(first: list[int], second: list[int]) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071


def _moved(context: list[int], prompt: Sequence[int]) -> range:
    """Find a context in a prompt that another model's template wrote, or else take all of that.

    The context's first and last token may have merged with other text there.
    """
    inner = context[1:-1]
    found = "".join(map(chr, prompt)).rfind("".join(map(chr, inner))) if inner else -1
    if found < 0:
        return range(len(prompt))
    return range(max(0, found - 1), min(len(prompt), found + len(inner) + 1))
