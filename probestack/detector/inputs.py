"""Check what a detector is given: its options, and the texts that it makes rows of."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import polars as pl
from pydantic import PositiveInt, StrictBool, field_validator

from probestack.cluster.gpus import visible_gpus
from probestack.config.base import Settings, briefly
from probestack.config.extract import EngineName, placeholders
from probestack.data.cells import tidied
from probestack.errors import DataError, ProbestackWarning
from probestack.methods.detector_folder import DetectorManifest

Texts = str | Iterable[str]
Contexts = str | Iterable[str | None] | None

# If fewer training rows than this had a context, the detector has also learnt to do without.
_MIN_CONTEXT_SHARE = 0.9


class LoadOptions(Settings):
    """The way that a detector runs its model. `Detector.load` describes the fields."""

    dtype: Literal["float32", "bfloat16", "float16"] | None
    engine: EngineName
    gpus: PositiveInt
    trust_remote_code: StrictBool

    @field_validator("gpus")
    @classmethod
    def _require_visible(cls, n_gpus: int) -> int:
        """Refuse too few GPUs. Without any, the model runs on the CPU, as a worker's does."""
        if n_gpus > 1 and 0 < (n_visible := len(visible_gpus())) < n_gpus:
            raise ValueError(f"expected at most the {n_visible} that can be seen")
        return n_gpus


def as_rows(
    questions: Texts, contexts: Contexts, responses: Texts | None, need_questions: bool
) -> pl.DataFrame:
    """Check the texts, and normalise them like a question file's. One context may serve all."""
    asked = _column("question", questions)
    if need_questions and (blank := (asked == "").arg_true()).len():
        raise DataError(f"Question {blank[0] + 1} is empty.")
    if contexts is None or isinstance(contexts, str):
        contexts = [contexts] * len(asked)
    columns = [
        _column("context", contexts, optional=True),
        _column(
            "response", [None] * len(asked) if responses is None else responses, responses is None
        ),
    ]
    for column in columns:
        if len(column) != len(asked):
            raise DataError(
                f"Expected one {column.name} for each of the {len(asked):,} questions, "
                f"not {len(column):,}."
            )
    return pl.DataFrame([asked, *columns]).with_row_index("id", offset=1)


def _column(name: str, texts: Any, optional: bool = False) -> pl.Series:
    items: list[Any] = list(texts) if _is_sequence(texts) else [texts]
    for number, item in enumerate(items, 1):
        if not (isinstance(item, str) or (optional and item is None)):
            raise DataError(f"Expected {name} {number} as text, not {briefly(item)}.")
    try:
        return pl.Series(name, [text and tidied(text) for text in items], pl.String)
    except UnicodeEncodeError as error:
        raise DataError(f"The {name} {error.object!r:.60} is not valid Unicode.") from None


def _is_sequence(value: object) -> bool:
    """Iterating over a dict or a table would give its keys or columns, which are not its texts."""
    if isinstance(value, str | bytes | bytearray | Mapping):
        return False
    return isinstance(value, Iterable) and len(getattr(value, "shape", [None])) == 1


def warn_of_missing_contexts(rows: pl.DataFrame, manifest: DetectorManifest) -> None:
    """Warn if some rows have no context, and the detector was trained with contexts."""
    n_missing = (rows["context"].fill_null("") == "").sum()
    if n_missing and _was_trained_with_contexts(manifest):
        warnings.warn(
            f"This detector was trained on questions with a context, and {n_missing:,} of these "
            f"{len(rows):,} came without one, so their probabilities cannot be trusted; pass "
            "`contexts` (--context).",
            ProbestackWarning,
            stacklevel=3,
        )


def _was_trained_with_contexts(manifest: DetectorManifest) -> bool:
    if manifest.context_share is not None:
        return manifest.context_share >= _MIN_CONTEXT_SHARE
    # Release 1 did not record the share, so only the prompt can tell.
    prompt = manifest.recipe.prompt
    in_examples = bool(prompt.examples) and all(example.context for example in prompt.examples)
    return in_examples or "context" in placeholders(prompt.template)
