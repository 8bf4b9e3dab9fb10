"""Pack prompts into one sequence, in which neighbours with a common prefix share its tokens.

A token's states depend only on the tokens before it, so the model needs to read a prefix such as
"Who was the", or a passage with several questions, only once.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from probestack.engine.rows import Row, Transcript


@dataclass(frozen=True)
class Packed:
    """The tokens of one forward pass, as a single sequence without padding.

    It begins with the newest token of each running row, and the new rows follow.
    """

    ids: list[int]
    """The tokens that the model reads."""
    offsets: list[int]
    """The position of each of `ids` among its row's own tokens."""
    n_running: int
    indices: list[list[int]]
    """For each new row, the indices of its tokens in `ids`."""
    n_borrowed: list[int]
    """For each new row, how many of its first tokens it shares with the row before it."""


def n_shared(*prompts: Sequence[int]) -> int:
    """Count the tokens that all the prompts begin with.

    A prompt's last token is never shared, since its logits start that prompt's answer.
    """
    columns = zip(*(ids[:-1] for ids in prompts), strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))


def pack(running: Sequence[Row], new: Iterable[Transcript]) -> Packed:
    ids, offsets = [row.answer.ids[-1] for row in running], [row.n_cached for row in running]
    indices, n_borrowed = list[list[int]](), []
    previous: Sequence[int] = ()
    for transcript in new:
        n = n_shared(previous, transcript.own_prompt)
        own = range(len(ids), len(ids) + transcript.n_tokens - n)
        indices.append([*(indices[-1][:n] if n else ()), *own])
        n_borrowed.append(n)
        ids += [*transcript.own_prompt[n:], *transcript.answer]
        offsets += range(n, transcript.n_tokens)
        previous = transcript.own_prompt
    return Packed(ids, offsets, len(running), indices, n_borrowed)


def rectangle(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """Stack lists of unequal length. A short one repeats its last number."""
    stacked = np.empty((len(rows), max(map(len, rows), default=0)), dtype=np.int64)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)], target[len(row) :] = row, row[-1]
    return stacked
