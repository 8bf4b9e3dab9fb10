"""Say where a store's other label sets disagree with the one that an evaluation uses."""

import numpy as np
import polars as pl

from probestack import metrics
from probestack.evaluate.held_out import HeldOutRows
from probestack.store import schema
from probestack.store.labels import LabelSet, label_set_names, read_label_set

# The share is of the rarer class: where 5% of the answers are right, 3% of all rows are a lot.
_NOTABLE_SHARE = 0.1
_MIN_DIFFERING = 3
_WORD_OVERLAP_LABELLERS = "rouge1", "rougeL"

_OURS, _THEIRS = pl.col("hallucinated"), pl.col("theirs")


def disagreement_cautions(held_out: HeldOutRows, ranking: np.ndarray) -> list[str]:
    """Return a caution for each label set that disagrees notably, starting with the worst.

    `ranking` is a method's for the test rows, and is measured against each such set too.
    """
    files = held_out.snapshot.files
    sets = {name: read_label_set(files, name) for name in label_set_names(files)}
    if (ours := sets.pop(held_out.label_set, None)) is None:
        return []
    answers = held_out.snapshot.main_samples.select(schema.ANSWER_KEY).collect()
    judged = answers.join(ours.table, schema.ANSWER_KEY).drop_nulls("hallucinated")
    counts = {name: _counts(_beside(judged, theirs)) for name, theirs in sets.items()}
    notable = [name for name in counts if _is_notable(counts[name])]
    notable.sort(key=lambda name: -counts[name]["differing"])
    tested = held_out.rows.with_columns(ranking=ranking)
    return [
        _describe(counts[name], ours.name, name)
        + _auroc_by(tested, sets[name])
        + _known_flaw(ours, sets[name])
        for name in notable
    ]


def _beside(rows: pl.DataFrame, labels: LabelSet) -> pl.DataFrame:
    """Keep the rows on which a label set has a verdict, and add it as `theirs`."""
    verdicts = labels.table.select(*schema.ANSWER_KEY, theirs="hallucinated")
    return rows.join(verdicts.drop_nulls("theirs"), schema.ANSWER_KEY)


def _counts(both: pl.DataFrame) -> dict[str, int]:
    return both.select(
        rows=pl.len(),
        rarer=pl.min_horizontal(_OURS.sum(), (~_OURS).sum()),
        differing=(_OURS != _THEIRS).sum(),
        right_in_ours=(~_OURS & _THEIRS).sum(),
        right_in_theirs=(_OURS & ~_THEIRS).sum(),
    ).row(0, named=True)


def _is_notable(counts: dict[str, int]) -> bool:
    return counts["differing"] >= max(_MIN_DIFFERING, _NOTABLE_SHARE * counts["rarer"])


def _describe(counts: dict[str, int], ours: str, theirs: str) -> str:
    return (
        f"Caution: the labels '{ours}' and '{theirs}' disagree on {counts['differing']:,} of "
        f"{counts['rows']:,} answers: only '{ours}' calls {counts['right_in_ours']:,} of them "
        f"right, and only '{theirs}' the other {counts['right_in_theirs']:,}."
    )


def _auroc_by(tested: pl.DataFrame, labels: LabelSet) -> str:
    both = _beside(tested, labels)
    if both["theirs"].n_unique() < 2:
        return ""
    auroc = metrics.auroc(both["ranking"].to_numpy(), both["theirs"].to_numpy())
    return f" By '{labels.name}', the test AUROC is {auroc:.3f}."


def _known_flaw(*sets: LabelSet) -> str:
    for labels in sets:
        if labels.labeller["name"] in _WORD_OVERLAP_LABELLERS:
            return (
                f" '{labels.name}' only counts shared words, so it passes \"Michael Jackson\" for "
                '"Michael Jordan", and fails a right answer in a long sentence.'
            )
    return ""
