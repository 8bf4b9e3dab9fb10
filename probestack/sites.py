"""Name the places in a model where activations are read.

A component, such as `mlp`, says which module is read. A position, such as `last`, says at which
token, or by which reduction over tokens. Together they name an array, and a layer (with a head,
for attention) picks one site in it. Every package uses these names, so this module imports nothing.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

CONTEXT_ATTENTION = "context_attention"
"""The component that has two features for each head: the logarithms of the sum and of the largest
of its attention weights on the context."""

WITH_HEADS = "attention", CONTEXT_ATTENTION
"""The components whose shape at a layer is (head, head_feature)."""

TOKENS = "tokens"
"""The only position that is not reduced to one vector: it keeps every answer token's state."""

CONTRAST = "contrast"
CONTRAST_PAIR = ("contrast_yes", "contrast_no")
"""The two positions that `contrast` is stored as."""

AFTER_TOKENS = "token_"
"""The prefix of positions such as `token_4`, which is the state after four answer tokens."""


def as_stored(positions: Iterable[str]) -> tuple[str, ...]:
    """Return the names that positions are stored under. Only `contrast` has others."""
    return tuple(
        stored for name in positions for stored in (CONTRAST_PAIR if name == CONTRAST else [name])
    )


class ArrayName(NamedTuple):
    """The name of the activations of one component at one position, over all layers."""

    component: str
    position: str

    def __str__(self) -> str:
        return f"{self.component}/{self.position}"

    @property
    def tokens_seen(self) -> int | None:
        """The number in a position such as `token_4`, or None for any other position."""
        is_numbered = self.position.startswith(AFTER_TOKENS)
        return int(self.position.removeprefix(AFTER_TOKENS)) if is_numbered else None

    @property
    def stored_positions(self) -> tuple[str, ...]:
        """The positions that a store must hold for this array to be read."""
        if self.position == CONTRAST:
            return CONTRAST_PAIR
        return (self.position,) if self.tokens_seen is None else (TOKENS,)


Activations = dict[ArrayName, "np.ndarray"]
"""Float32 arrays, each of shape (row or token, layer, *features)."""


class Site(NamedTuple):
    """The activations that one probe reads."""

    component: str
    position: str
    layer: int | None = None
    """None for a probe that reads all layers at once."""
    head: int | None = None


def describe_layer_and_head(layer: int | None, head: int | None) -> str:
    """Say where a site is within its array, as in "layer 12, head 3"."""
    if layer is None:
        return "all layers"
    return f"layer {layer}" + ("" if head is None else f", head {head}")


class ProbeName(NamedTuple):
    """A probe's kind and site. Stored files spell it like `linear/attention/last/12/3`."""

    kind: str
    site: Site

    def __str__(self) -> str:
        return "/".join(str(part) for part in (self.kind, *self.site) if part is not None)

    @classmethod
    def parse(cls, name: str) -> "ProbeName | None":
        """Parse a stored name. Return None for a name that is not a probe's, such as `PE`."""
        match name.split("/"):
            case [kind, component, position, *numbers]:
                return cls(kind, Site(component, position, *map(int, numbers)))
        return None
