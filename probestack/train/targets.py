"""Infer a target's type, turn its values into labels, and check that they can be learnt."""

from collections.abc import Collection

import polars as pl

from probestack.config.train import TargetType, TrainConfig
from probestack.errors import DataError, listed
from probestack.store.run_specs import Target
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.train.target_source import TargetSource

_MAX_CLASSES = 100
_MAX_NUMBERED_CLASSES = 12
# The probes' predictions and weights are stored in float32.
_MAX_NUMBER = 1e30
# These may be classes too, as NA is for North America, so they count only among numbers.
_MISSING_NUMBERS = ["na", "n/a", "#n/a", "nan", "null", "none", "-", "?"]
_BOOLEAN_WORDS = {"false": "0", "no": "0", "true": "1", "yes": "1"}


def with_target_values(rows: pl.DataFrame, source: TargetSource) -> tuple[pl.DataFrame, Target]:
    """Add `target_value` to rows that have a `split` and a `target`, and return the target too.

    A row gets no value if it has no target, or if no training row has its class.
    """
    name, texts = source.name, _normalised(rows["target"], source.type)
    if len(distinct := texts.drop_nulls().unique(maintain_order=True)) < 2:
        found = f"is {distinct[0]!r:.60} in every row that has it" if len(distinct) else "is empty"
        raise DataError(
            f"The target '{name}' {found}, so there is nothing to predict; choose another, or "
            "check any --where."
        )
    target_type = source.type or _inferred_type(name, distinct)
    if target_type == "number":
        target = Target(name=name, type="number")
    else:
        _check_class_count(name, target_type, distinct)
        trained = texts.filter(rows["split"] == "train").drop_nulls().unique()
        classes = _ordered(distinct) if target_type == "binary" else _ordered(trained)
        target = Target(name=name, type=target_type, classes=classes)
    return rows.with_columns(target=texts, target_value=_encoded(texts, target)), target


def target_of_other_store(other: Snapshot, run: ProbeRun, target: Target) -> pl.DataFrame:
    """Return the `target` and `target_value` of each row of a store that a run is tested on."""
    settings = TrainConfig(target=target.name, target_type=target.type)
    source = TargetSource.in_store(other, settings)
    samples = other.labelled_for_run(run.spec.labels and other.labels_like(run.spec.labels))
    written = source.values(other, samples)
    # With fewer classes than the run had, "Yes" and "No" alone would be respelt as booleans.
    is_known = written.is_in(list(target.classes))
    texts = written.zip_with(is_known.fill_null(False), _normalised(written, target.type))
    return pl.DataFrame({"target": texts, "target_value": _encoded(texts, target)})


def _encoded(texts: pl.Series, target: Target) -> pl.Series:
    """Return each text's number or the index of its class, or null for an unknown class."""
    if target.type == "number":
        return _as_numbers(target.name, texts)
    return texts.cast(pl.Enum(target.classes), strict=False).to_physical().cast(pl.Float64)


def _numbers(texts: pl.Series) -> pl.Series:
    return texts.cast(pl.Float64, strict=False).fill_nan(None)


def _normalised(texts: pl.Series, asked: TargetType | None) -> pl.Series:
    """Write equal numbers or booleans alike, and make a number's marks for "missing" null."""
    lower = texts.str.to_lowercase()
    if lower.drop_nulls().is_in(list(_BOOLEAN_WORDS)).all():
        return lower.replace(_BOOLEAN_WORDS) if asked == "number" else lower
    numbers, is_missing = _numbers(texts), lower.is_in(_MISSING_NUMBERS).fill_null(True)
    if (numbers.is_not_null() | is_missing).all():
        # Adding zero turns -0.0 into 0.0.
        respelt = (numbers + 0.0).cast(pl.String).str.strip_suffix(".0")
        # As classes, versions such as 3.1 and 3.10 differ.
        is_name = (numbers != numbers.round()).fill_null(False) & (asked == "multiclass")
        return texts.zip_with(is_name, respelt)
    return texts.set(is_missing, None) if asked == "number" else texts


def _inferred_type(name: str, distinct: pl.Series) -> TargetType:
    numbers = _numbers(distinct)
    if len(distinct) == 2:
        return "binary"
    if not numbers.has_nulls():
        is_few = len(numbers) <= _MAX_NUMBERED_CLASSES and (numbers == numbers.round()).all()
        return "multiclass" if is_few else "number"
    if numbers.count() > max(_MAX_NUMBERED_CLASSES, numbers.null_count()):
        raise DataError(
            f"The target '{name}' is mostly numbers, but also has {_examples(distinct, numbers)}; "
            "leave those rows out with --where, or pass --target-type multiclass."
        )
    return "multiclass"


def _examples(texts: pl.Series, numbers: pl.Series) -> str:
    """List some of the texts that did not become numbers."""
    others = texts.filter(numbers.is_null()).drop_nulls().unique(maintain_order=True)
    return listed((f"{text!r:.40}" for text in others), most=3)


def _as_numbers(name: str, texts: pl.Series) -> pl.Series:
    numbers = _numbers(texts)
    numbers = numbers.set((numbers.abs() > _MAX_NUMBER).fill_null(False), None)
    if numbers.null_count() > texts.null_count():
        raise DataError(
            f"The target '{name}' is to be a number within ±{_MAX_NUMBER:g}, but has "
            f"{_examples(texts, numbers)}; leave those rows out with --where, or give another "
            "--target-type."
        )
    return numbers


def _check_class_count(name: str, target_type: TargetType, distinct: pl.Series) -> None:
    most = 2 if target_type == "binary" else _MAX_CLASSES
    if len(distinct) > most:
        examples = ", ".join(f"{text!r:.40}" for text in distinct[:3])
        raise DataError(
            f"The target '{name}' has {len(distinct):,} classes, such as {examples}, and a "
            f"{target_type} one may have {most}; merge some with an SQL expression, keep fewer "
            "with --where, or give another --target-type."
        )


def _ordered(classes: pl.Series) -> tuple[str, ...]:
    """Sort classes, so that the positive one of two comes last: 1, true, yes or hallucinated."""
    if not (numbers := _numbers(classes)).has_nulls():
        return tuple(classes.gather(numbers.arg_sort()))
    return tuple(sorted(classes, key=lambda text: (text == "hallucinated", text)))


def require_varied(rows: pl.DataFrame, target: Target, test_where: str | None) -> None:
    """Refuse rows on which the target cannot be learnt, or a held-out set that cannot test it."""
    for split in ("train", "validation"):
        found = rows.filter(split=split).drop_nulls("target_value")["target"]
        if found.n_unique() < 2:
            state = f"is {found[0]!r:.60} in all {len(found):,}" if len(found) else "is in none"
            raise DataError(
                f"The target '{target.name}' {state} of the usable {split} rows, and a probe needs "
                f"at least two values{_untrained_clause(rows, split)}; add questions, or check "
                "any --where and --test-where."
            )
    if test_where and rows.filter(split="test")["target_value"].is_null().all():
        raise DataError(
            f"No row that meets --test-where {test_where!r} has a value of the target "
            f"'{target.name}' that can be tested{_untrained_clause(rows, 'test')}; hold out other "
            "rows."
        )


def untrained_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the rows that are left out because no training row has their class."""
    return rows.filter(pl.col("target").is_not_null(), pl.col("target_value").is_null())


def _untrained_clause(rows: pl.DataFrame, split: str) -> str:
    classes = untrained_rows(rows).filter(split=split)["target"].unique().sort().to_list()
    return f" (no training row has {_class_list(classes)})" if len(classes) else ""


def _class_list(classes: Collection[str]) -> str:
    return f"the class{'es' * (len(classes) > 1)} {listed(f'{each!r:.40}' for each in classes)}"


def left_out_notes(rows: pl.DataFrame) -> list[str]:
    """Return a sentence for each reason why rows were left out of a run with a target."""
    notes = []
    if n_missing := rows["target"].null_count():
        notes.append(f"Left out {n_missing:,} of {len(rows):,} rows, which have no target.")
    if len(untrained := untrained_rows(rows)):
        notes.append(
            f"Left out {len(untrained):,} validation and test rows, since no training row has "
            f"{_class_list(untrained['target'].unique().sort().to_list())}."
        )
    return notes
