"""Find a run's target among a store's columns and label sets, and read it."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from probestack.config.train import TargetType, TrainConfig
from probestack.errors import ConfigError, StoreError, listed
from probestack.store import schema
from probestack.store.labels import label_set_names, read_label_set
from probestack.store.snapshot import Snapshot
from probestack.store.sql import column_values, input_columns, is_stored_name, mentions_verdicts

_LABELS_PREFIX = "labels."


@dataclass(frozen=True)
class TargetSource:
    """Where a run's target comes from: a label set, or else a column or an SQL expression."""

    name: str
    label_set: str | None
    type: TargetType | None
    """The type that the user asked for, if any."""

    @classmethod
    def of(cls, config: TrainConfig, columns: pl.Schema, sets: Collection[str]) -> "TargetSource":
        """Look the target's name up among the samples' columns and the label sets."""
        name, inputs = str(config.target), input_columns(columns)
        is_input = name.lower() in map(str.lower, inputs)
        if is_input and name in sets:
            raise ConfigError(
                f"The target '{name}' is both a column and a label set; write input.{name} or "
                f"{_LABELS_PREFIX}{name}."
            )
        if is_input and is_stored_name(columns, name):
            raise ConfigError(
                f"The target '{name}' is a column of both the store and its input; write "
                f'input.{name} or samples."{name}".'
            )
        label_set = next((n for n in sets if name in (n, _LABELS_PREFIX + n)), None)
        if label_set and config.labels not in (None, label_set):
            raise ConfigError(
                f"The target is the label set '{label_set}', and a run reads only one; leave out "
                f"the labels '{config.labels}'."
            )
        return cls(name, label_set, config.target_type)

    @classmethod
    def in_store(cls, snapshot: Snapshot, config: TrainConfig) -> "TargetSource":
        columns = snapshot.labelled_for_run("").collect_schema()
        return cls.of(config, columns, label_set_names(snapshot.files))

    def values(self, snapshot: Snapshot, samples: pl.LazyFrame) -> pl.Series:
        """Return the target of each of these samples as text, or null where it has none."""
        if self.label_set is None:
            return self.column(samples, label_set_names(snapshot.files))
        verdicts = read_label_set(snapshot.files, self.label_set).table.lazy()
        rows = samples.select(schema.ANSWER_KEY).join(
            verdicts, schema.ANSWER_KEY, "left", maintain_order="left"
        )
        names = {False: "right", True: "hallucinated"}
        verdict = pl.col("hallucinated").replace_strict(names, return_dtype=pl.String)
        value = pl.col("score").cast(pl.String) if self.type == "number" else verdict
        return rows.select(value).collect().to_series()

    def column(self, samples: pl.LazyFrame, sets: Collection[str]) -> pl.Series:
        """Return the values of a target that is no label set. `sets` are listed in an error."""
        try:
            values = column_values(samples, self.name).alias("target")
        except StoreError as error:
            inputs = listed(input_columns(samples.collect_schema()), most=30)
            raise StoreError(
                f"The target {self.name!r:.100} cannot be read: the input's own columns are "
                f"{inputs}, and the label sets are {listed(sets)}. A column that was read as the "
                f"references is now `references`, and one of labels is the set 'given'. {error}"
            ) from None
        if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Duration):
            raise ConfigError(
                f"The target '{self.name}' has lists, objects or bytes, and a probe predicts one "
                "class or number; give an SQL expression that makes one, such as its len(...)."
            )
        return values.cast(pl.String).str.strip_chars().replace("", None)


def labels_read(snapshot: Snapshot, config: TrainConfig) -> str:
    """Return the name of the label set that a run reads, or an empty one if it needs none."""
    named = config.labels or snapshot.manifest.default_labels
    if config.target is None:
        return named
    source = TargetSource.in_store(snapshot, config)
    expressions = " ".join(filter(None, [config.target, config.where, config.test_where]))
    exists = config.labels or named in label_set_names(snapshot.files)
    return source.label_set or (named if exists and mentions_verdicts(expressions) else "")
