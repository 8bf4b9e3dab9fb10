"""What a detection method may look at. It holds no test label and no test metric."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from probestack.store import schema
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot


@dataclass(frozen=True)
class Evidence:
    samples: pl.DataFrame
    """The run's rows, with `token_logprobs` and `token_entropies`."""
    validation: np.ndarray
    """Places of the validation rows among them."""
    validation_labels: np.ndarray
    layer_probes: pl.DataFrame
    """The probes of the residual stream at the last token, by layer, with their `scores`."""
    kind: str
    """The kind of probe that the run has at every site."""
    last_layer: int

    @classmethod
    def of(cls, snapshot: Snapshot, run: ProbeRun) -> "Evidence":
        tokens = snapshot.samples.select("token_logprobs", "token_entropies").collect()
        validation = np.flatnonzero(run.rows["split"] == "validation")
        site = {"component": "residual", "position": "last"}
        probes = run.metrics(**site).join(
            run.predictions(**site), schema.SITE.names(), nulls_equal=True, maintain_order="left"
        )
        return cls(
            samples=tokens[snapshot.places_of(run.rows)],
            validation=validation,
            validation_labels=run.rows["hallucinated"].to_numpy()[validation],
            layer_probes=probes.drop("^test_.*$"),
            kind=run.spec.settings["probe"],
            last_layer=snapshot.manifest.model.n_layers - 1,
        )
