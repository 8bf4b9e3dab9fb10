"""List the kinds of probe. This table does not import torch, so planning can read it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ProbeKind:
    """The properties of a kind of probe that are known without fitting one."""

    network: str | None
    """The function in `methods.networks` that applies its saved weights. None if it saves none."""
    n_weights: Callable[[int], int]
    """A function from the number of features to the approximate number of saved weights."""
    reads: Literal["site", "contrast", "all layers"] = "site"
    """What one probe reads: a site, a site's contrast pair, or all layers of an array."""
    batch_bytes: int = 0
    """The memory up to which the features of several layers are fitted together."""
    release_1_network: str | None = None
    """The function that applies probes from release 1, if it differs from `network`."""


PROBE_KINDS = {
    "linear": ProbeKind("linear_logits", lambda width: width + 1),
    "saplma": ProbeKind("saplma_logits", lambda width: 256 * width + 41_473, batch_bytes=2**28),
    "mass-mean": ProbeKind("linear_logits", lambda width: width + 1),
    "ccs": ProbeKind(
        "ccs_logits",
        lambda width: 5 * width + 1,
        "contrast",
        batch_bytes=2**26,
        release_1_network="clamped_ccs_logits",
    ),
    "clap": ProbeKind("clap_logits", lambda width: 128 * width + 330_241, "all layers"),
}
"""Each kind is fitted by the module of the same name in `probestack.train.solvers`."""

TOKEN_PROBE, SEQUENCE_PROBE = "token", "sequence"
"""The kinds in a span run, which score each token. The labels ask for them, and not `--probe`."""

_KINDS = PROBE_KINDS | {
    TOKEN_PROBE: ProbeKind("token_logits", lambda width: width + 1, "all layers"),
    SEQUENCE_PROBE: ProbeKind(
        "sequence_logits", lambda width: 320 * width + 2_900_000, "all layers"
    ),
}
_ESTIMATOR = ProbeKind(None, lambda width: 0)


def kind_of(name: str) -> ProbeKind:
    """Look a kind up. A name that is not in the table is a scikit-learn estimator's."""
    return _KINDS.get(name, _ESTIMATOR)
