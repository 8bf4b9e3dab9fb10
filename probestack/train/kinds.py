"""The table of probe kinds. Each is a module that is imported, with torch, only by workers."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from probestack.train.probe import Fit


@dataclass(frozen=True)
class ProbeKind:
    module: str
    """It has a function `fit`, of the protocol `probe.Fit`."""
    n_weights: Callable[[int], int]
    """About how many numbers a probe of this width saves."""

    @property
    def fit(self) -> "Fit":
        return import_module(self.module, __package__).fit


PROBE_KINDS = {
    "linear": ProbeKind(".linear", lambda width: width + 1),
    "saplma": ProbeKind(".saplma", lambda width: 256 * width + 41_473),
}
