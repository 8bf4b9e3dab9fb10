"""Find the unsupported spans of live answers."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from probestack.detector.model import Answered, DetectorModel
from probestack.methods.scoring import as_stored_values, token_scores_of
from probestack.methods.spans.model import SpanModel
from probestack.models.token_ranges import token_ranges_column
from probestack.sites import TOKENS, ArrayName
from probestack.store.recipe import CaptureRecipe

SPAN_COLUMNS = pl.Schema(
    {"start": pl.Int64(), "end": pl.Int64(), "text": pl.String(), "probability": pl.Float64()}
)


@dataclass(frozen=True)
class SpanMethod:
    """A span model as a detector's method. Its ratings also have each answer's `spans`."""

    spans: SpanModel

    @property
    def capture(self) -> CaptureRecipe:
        layers = {array.component: layers for array, layers in self.spans.sites.items()}
        return CaptureRecipe(
            components=tuple(layers), positions=(TOKENS,), layers=(), component_layers=layers
        )

    def rate(self, answered: Answered, model: DetectorModel) -> pl.DataFrame:
        sites = self.spans.sites

        def read(array: ArrayName, layers: list[int]) -> np.ndarray:
            return as_stored_values(
                answered.activations[array][:, list(map(sites[array].index, layers))]
            )

        ratings = self.spans.rate(_as_samples(answered, model), read)
        spans = [
            [span | {"text": response[span["start"] : span["end"]]} for span in found]
            for found, response in zip(ratings["found"], answered.rows["response"], strict=True)
        ]
        return ratings.select(
            "probability",
            "flagged",
            ranking="probability",
            spans=pl.Series(spans, dtype=pl.List(pl.Struct(SPAN_COLUMNS))),
        )


def _as_samples(answered: Answered, model: DetectorModel) -> pl.DataFrame:
    """Give the rows the columns that extraction would have stored with them."""
    answers, rows = answered.answers, answered.rows
    ids = [answer.ids for answer in answers]
    ranges = token_ranges_column(model.prompts.detokenizer, ids, rows["response"])
    return rows.with_columns(ranges, *token_scores_of(answers))
