"""Pack prompts into one sequence, in which neighbours with a common prefix share its tokens.

A token's states depend only on the tokens before it, so the model needs to read a prefix such as
"Who was the", or a passage with several questions, only once.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile


@dataclass(frozen=True)
class Packed:
    """The tokens of one forward pass, as a single sequence without padding."""

    ids: list[int]
    """The tokens that the model reads."""
    offsets: list[int]
    """The position of each of `ids` among its row's own tokens."""
    indices: list[list[int]]
    """For each row, the indices of its tokens in `ids`."""


def n_shared(*prompts: Sequence[int]) -> int:
    """Count the tokens that all the prompts begin with.

    A prompt's last token is never shared, since its logits start that prompt's answer.
    """
    columns = zip(*(ids[:-1] for ids in prompts), strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))


def pack(newest: Sequence[int], cached: Sequence[int], prompts: Iterable[Sequence[int]]) -> Packed:
    """Pack the newest token of each running row, followed by the prompts of the new rows.

    `cached` gives the number of tokens that each running row already has in the KV cache.
    """
    ids, offsets, indices = list(newest), list(cached), [[place] for place in range(len(newest))]
    previous: Sequence[int] = ()
    for prompt in prompts:
        n = n_shared(previous, prompt)
        shared = indices[-1][:n] if n else []
        indices.append([*shared, *range(len(ids), len(ids) + len(prompt) - n)])
        ids += prompt[n:]
        offsets += range(n, len(prompt))
        previous = prompt
    return Packed(ids, offsets, indices)
