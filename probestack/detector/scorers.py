"""A rule with the probes that it reads, applied to what the decoder has just captured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from probestack.extract.engine.answers import Answer
from probestack.store import schema
from probestack.store.arrays import narrowest
from probestack.store.manifest import CaptureRecipe
from probestack.train.answer_scores import answer_scores
from probestack.train.features import stored_positions
from probestack.train.rules import Rule
from probestack.train.saved import SavedProbes

if TYPE_CHECKING:
    from probestack.extract.engine.decode import Activations


@dataclass(frozen=True)
class Scorer:
    rule: Rule
    probes: list[SavedProbes]

    @classmethod
    def of(cls, rule: Rule, probes: Sequence[SavedProbes]) -> "Scorer":
        return cls(rule, [part for some in probes if (part := some.only(rule.inputs))])

    def scores(
        self, activations: "Activations", layers: Sequence[int], answers: Sequence[Answer] = ()
    ) -> np.ndarray:
        """`layers` are those that were captured."""

        def read(component: str, position: str, wanted: list[int]) -> np.ndarray:
            values = activations[component, position][:, [layers.index(n) for n in wanted]]
            # As a store rounds them. A probe may lean on a feature that varies by a last bit.
            return narrowest(values).astype(np.float32)

        tokens = [[answer.logprobs for answer in answers], [answer.entropies for answer in answers]]
        columns = {name: schema.SAMPLES[name] for name in schema.TOKEN_SCORES}
        values = answer_scores(pl.DataFrame(tokens, columns, orient="col"))
        for probes in self.probes:
            values |= probes.values(read)
        return self.rule.scores(values)


def needed_capture(scorers: Sequence[Scorer]) -> CaptureRecipe:
    blocks = [probes.group.block for scorer in scorers for probes in scorer.probes]
    return CaptureRecipe(
        components=tuple(sorted({block.component for block in blocks})),
        positions=tuple(sorted({name for block in blocks for name in stored_positions(block)})),
        layers=tuple(sorted({layer for block in blocks for layer in block.layers})),
    )
