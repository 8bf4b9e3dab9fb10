"""Packing prompts into one sequence, in which neighbours that begin alike share their tokens.

A token's states depend only on the tokens before it, so the model need read a beginning such as
"Who was the", or a passage with several questions, only once.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile


@dataclass(frozen=True)
class Packed:
    ids: list[int]
    """What the model reads."""
    offsets: list[int]
    """Of each of `ids`, among its row's own tokens."""
    places: list[list[int]]
    """For each row, where in `ids` its tokens are."""


def n_shared(*prompts: Sequence[int]) -> int:
    """How many tokens all begin with. Each keeps its last, whose logits start its answer."""
    columns = zip(*(ids[:-1] for ids in prompts), strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))


def pack(newest: Sequence[int], cached: Sequence[int], prompts: Iterable[Sequence[int]]) -> Packed:
    """First the newest token of each row that has some `cached`, then the new rows' prompts."""
    ids, offsets, places = list(newest), list(cached), [[place] for place in range(len(newest))]
    before: Sequence[int] = ()
    for prompt in prompts:
        n = n_shared(before, prompt)
        borrowed = places[-1][:n] if n else []
        places.append([*borrowed, *range(len(ids), len(ids) + len(prompt) - n)])
        ids += prompt[n:]
        offsets += range(n, len(prompt))
        before = prompt
    return Packed(ids, offsets, places)
