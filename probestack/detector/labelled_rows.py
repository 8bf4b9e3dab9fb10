"""Read and label the rows that a detector is recalibrated on, and refuse too few."""

from dataclasses import dataclass

import polars as pl

from probestack.config.experiment import DatasetConfig
from probestack.config.extract import LONG_FORM
from probestack.data.questions import read_questions
from probestack.errors import ConfigError, DataError
from probestack.evaluate.measures import class_sizes
from probestack.extract.choices import require_choices
from probestack.extract.tasks import TASKS
from probestack.labels.answers import apply_labeller, prepare_labeller
from probestack.labels.base import AnswerLabeller, AnswerToLabel
from probestack.labels.registry import GIVEN, LABELLERS
from probestack.methods.detector_folder import DetectorManifest
from probestack.progress import note

MIN_PER_CLASS = 5
_MIN_ROWS = 30

_HAS_REFERENCES = pl.col("references").list.len() > 0


def read_rows(data: DatasetConfig, manifest: DetectorManifest) -> pl.DataFrame:
    """Read the rows that have a verdict or references, except for the prompt's own examples."""
    prompt = manifest.recipe.prompt
    questions = read_questions(data, long_form=prompt.task == LONG_FORM or None)
    for line in questions.notes:
        note(line)
    rows = questions.limited([example.group for example in prompt.examples if example.group])
    if prompt.task == "statement" and rows["response"].has_nulls():
        raise DataError("This detector rates statements; name their column with --response-column.")
    if prompt.task not in ("statement", LONG_FORM) and (rows["question"] == "").any():
        raise DataError("This detector needs questions; name their column with --question-column.")
    require_choices(rows, prompt)
    usable = rows.filter(pl.col("hallucinated").is_not_null() | _HAS_REFERENCES)
    if len(usable) < _MIN_ROWS:
        raise DataError(
            f"Recalibrating needs at least {_MIN_ROWS} rows with a verdict or references, and "
            f"{len(usable):,} of these {len(rows):,} have one; give about 100, and name their "
            "columns with --label-column or --references-column if need be."
        )
    if len(usable) < len(rows):
        note(f"Left out {len(rows) - len(usable):,} rows with neither a verdict nor references.")
    return usable


@dataclass(frozen=True)
class RowLabels:
    """Where the verdicts come from: the file, and for the rows that it leaves open a labeller."""

    name: str
    labeller: AnswerLabeller | None

    @classmethod
    def of(cls, rows: pl.DataFrame, data: DatasetConfig, manifest: DetectorManifest) -> "RowLabels":
        if not rows["hallucinated"].has_nulls():
            if data.labeller not in (None, GIVEN):
                raise ConfigError(
                    "Every row comes with a verdict, so leave out --labeller, or ignore those "
                    "verdicts with --label-column ''."
                )
            return cls(GIVEN, None)
        name = data.labeller or _default_labeller(manifest)
        labeller = prepare_labeller(name, data)
        if not isinstance(labeller, AnswerLabeller):
            raise ConfigError(f"The labeller '{name}' needs a whole store; choose another.")
        labeller.check()
        note(f"The labeller '{name}' judges the answers that come without a verdict.")
        return cls(f"{GIVEN} and {name}" if rows["hallucinated"].count() else name, labeller)

    def add_to(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Judge the rows that have a response and no verdict."""
        is_open = rows["hallucinated"].is_null() & rows["response"].is_not_null()
        if self.labeller is None or not is_open.any():
            return rows
        texts = rows.filter(is_open)["question", "response", "references", "choices"]
        answers = [
            AnswerToLabel(question, response, tuple(references), tuple(choices or ()))
            for question, response, references, choices in texts.iter_rows()
        ]
        verdicts = [verdict.hallucinated for verdict in apply_labeller(answers, self.labeller)]
        found = pl.Series(verdicts, dtype=pl.Boolean)
        return rows.with_columns(rows["hallucinated"].clone().scatter(is_open.arg_true(), found))


def require_both_classes(rows: pl.DataFrame) -> None:
    """Refuse rows among whose verdicts either class is too rare to fit a calibration to."""
    judged = rows.drop_nulls("hallucinated")
    n_wrong, n_right = class_sizes(judged["hallucinated"].to_numpy(), judged["group"].to_numpy())
    if len(judged) < _MIN_ROWS or min(n_wrong, n_right) < MIN_PER_CLASS:
        raise DataError(
            f"Recalibrating needs {_MIN_ROWS} verdicts, with both classes on at least "
            f"{MIN_PER_CLASS} questions each. These rows have {len(judged):,}, with right answers "
            f"to {n_right:,} questions and hallucinated answers to {n_wrong:,}; add rows, or "
            "check the labels."
        )


def _default_labeller(manifest: DetectorManifest) -> str:
    """Return the detector's own labeller if it needs no model or store, or else its task's."""
    entry = LABELLERS.get(manifest.labels)
    if entry and not (entry.has_model or entry.scores):
        return manifest.labels
    return next(iter(TASKS[manifest.recipe.prompt.task].labellers), "match")
