"""Say which rows are unlike those that a detector has learnt from, and why."""

from collections import Counter

import numpy as np
import polars as pl

from probestack.config.extract import placeholders
from probestack.detector.model import Answered
from probestack.methods.detector_folder import DetectorManifest, SavedDetector
from probestack.methods.familiarity.profile import RowProfile

UNFAMILIAR = "unfamiliar"
SEPARATOR = "; "
_MISSING_CONTEXT = "missing context"

# Between these shares of rows with a context, a detector has learnt to do with and without one.
_HARDLY_ANY_CONTEXTS, _MOSTLY_CONTEXTS = 0.01, 0.9


def context_share(rows: pl.DataFrame) -> float:
    """Return the share of the rows that have a context."""
    return float(_have_contexts(rows).mean())


def unfamiliar_reasons(saved: SavedDetector, answered: Answered, skipped: pl.Series) -> pl.Series:
    """Return the column `unfamiliar`, which has each row's reasons, or null if there are none."""
    rows = answered.rows.with_columns(response=pl.when(~skipped).then("response"))
    reasons = _context_reasons(saved.manifest, rows)
    if (profile := saved.profile) and len(rows):
        distant = _are_distant(profile, answered, skipped.to_numpy())
        for own, of_texts, far in zip(reasons, profile.text_reasons(rows), distant, strict=True):
            own += [*of_texts, "activation distance"] if far else of_texts
    return pl.Series(UNFAMILIAR, [SEPARATOR.join(own) or None for own in reasons], pl.String)


def describe_unfamiliar(reasons: pl.Series) -> str:
    """Return the warning about a column of reasons, of which some are not null."""
    counts = Counter(each for row in reasons.drop_nulls() for each in row.split(SEPARATOR))
    found = ", ".join(f"{reason}: {count:,}" for reason, count in counts.most_common())
    remedy = (
        "Pass `contexts` (--context), or name a file's column of them with --context-column."
        if _MISSING_CONTEXT in counts
        else "About 1% of rows look so by chance; if more do, see `probestack recalibrate`."
    )
    return (
        f"The input is unfamiliar (unlike the detector's training rows) in {reasons.count():,} "
        f"of {len(reasons):,} rows, whose probabilities may not hold ({found}). {remedy} "
        "This detector will not warn again."
    )


def _have_contexts(rows: pl.DataFrame) -> np.ndarray:
    return (rows["context"].cast(pl.String).fill_null("") != "").to_numpy()


def _context_reasons(manifest: DetectorManifest, rows: pl.DataFrame) -> list[list[str]]:
    share = manifest.context_share
    if share is None:
        # Release 1 did not record the share, so only the prompt can tell.
        examples, template = manifest.recipe.prompt.examples, manifest.recipe.prompt.template
        in_examples = bool(examples) and all(example.context for example in examples)
        needed, unseen = in_examples or "context" in placeholders(template), False
    else:
        needed, unseen = share >= _MOSTLY_CONTEXTS, share < _HARDLY_ANY_CONTEXTS
    if_present = ["unexpected context"] if unseen else []
    if_absent = [_MISSING_CONTEXT] if needed else []
    return [list(if_present if present else if_absent) for present in _have_contexts(rows)]


def _are_distant(profile: RowProfile, answered: Answered, skipped: np.ndarray) -> np.ndarray:
    if (site := profile.limits.site) is None:
        return np.zeros_like(skipped)
    distant = profile.are_distant(site.captured(answered.activations, answered.layers))
    # A question that was skipped has no answer for the other positions to be in.
    return distant if site.block.position == "prompt_last" else distant & ~skipped
