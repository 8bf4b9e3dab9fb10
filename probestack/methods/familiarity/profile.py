"""Gather what is usual for a detector's rows, and name the ways in which a new row differs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from probestack.methods.familiarity.limits import MIN_ROWS
from probestack.methods.familiarity.states import (
    DistanceSite,
    distance_limit,
    distances,
    fit_gaussian,
)
from probestack.methods.familiarity.text import TextProfile, count_letter_runs, usual_scripts
from probestack.store.records import StoredFields
from probestack.store.schema import with_optional_inputs

_MAX_ROWS = 4000
_MIN_TEXTS = 10
_COUNTS = "letter_runs"

# An answer has room for a sentence around it, which changes its style and not its kind.
_SLACK_CHARACTERS = {"question": 40, "context": 40, "answer": 120}


class ProfileLimits(StoredFields):
    """The part of a profile that `detector.json` holds."""

    texts: dict[str, TextProfile]
    """The profiles of the `question`, `context` and `answer`, where enough rows had one."""
    scripts: tuple[str, ...]
    site: DistanceSite | None = None
    farthest: float = 0
    """The limit on the distance at `site`."""


@dataclass(frozen=True)
class RowProfile:
    """Statistics of the rows that a detector has learnt from. They hold no text and no row."""

    limits: ProfileLimits
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def of(
        cls, rows: pl.DataFrame, site: DistanceSite | None = None, states: np.ndarray | None = None
    ) -> "RowProfile":
        """Describe rows with a `group` and their texts, and their `states` at a site if given."""
        texts = {
            column.name: column.filter(column != "").unique(maintain_order=True).to_list()
            for column in _texts(rows)
        }
        counts = count_letter_runs(text for some in texts.values() for text in some)
        profiles = {
            name: TextProfile.of(some, counts, _SLACK_CHARACTERS[name])
            for name, some in texts.items()
            if len(some) >= _MIN_TEXTS
        }
        scripts = sorted({script for some in texts.values() for script in usual_scripts(some)})
        limits = ProfileLimits(texts=profiles, scripts=tuple(scripts))
        if states is None or rows["group"].n_unique() < MIN_ROWS:
            return cls(limits, {_COUNTS: counts})
        distance = {"site": site, "farthest": distance_limit(states, rows["group"])}
        return cls(limits.model_copy(update=distance), {_COUNTS: counts, **fit_gaussian(states)})

    def text_reasons(self, rows: pl.DataFrame) -> list[list[str]]:
        """Return the ways in which each row's texts are unusual. A null text is passed over."""
        return [
            [reason for name in self.limits.texts for reason in self._reasons(name, row[name])]
            for row in _texts(rows).iter_rows(named=True)
        ]

    def are_distant(self, states: np.ndarray) -> np.ndarray:
        """Return whether each row's activations at the site are too far from the usual ones."""
        return distances(self.arrays, states) > self.limits.farthest

    def _reasons(self, name: str, text: str | None) -> Iterator[str]:
        # A question or a context may be left out, but an empty answer leaves nothing to rate.
        if text is None or not (text or name == "answer"):
            return
        profile = self.limits.texts[name]
        if not max(1, profile.shortest) <= len(text) <= profile.longest:
            yield f"{name} length ({'long' if len(text) > profile.longest else 'short'})"
        if profile.is_foreign(text, self.limits.scripts, self.arrays[_COUNTS]):
            yield f"{name} language"


def thinned(rows: pl.DataFrame) -> pl.DataFrame:
    """Keep as many rows as a profile needs, evenly spaced."""
    return rows.gather_every(max(1, -(-len(rows) // _MAX_ROWS)))


def _texts(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the texts that are profiled. A question includes its choices and earlier turns."""
    turns = pl.col("messages").list.eval(pl.element().struct.field("content")).list.reverse()
    asked = pl.coalesce(turns.list.join("\n"), "question")
    question = pl.concat_str(
        asked, pl.col("choices").list.join("\n"), separator="\n", ignore_nulls=True
    )
    return with_optional_inputs(rows).select(
        question=question, context=pl.col("context").cast(pl.String), answer="response"
    )
