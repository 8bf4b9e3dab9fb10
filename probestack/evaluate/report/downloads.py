"""Make the files of a report's tables, each of which names its model and its data set."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import NamedTuple

import polars as pl

from probestack.evaluate.report.blocks import DataFile, ReportBlock
from probestack.evaluate.results import data_set_of, model_of
from probestack.evaluate.table import ResultTable
from probestack.formats import as_csv
from probestack.store.snapshot import Snapshot

# Most file systems take names of 255 bytes, and the table's name follows.
_MAX_STEM_BYTES = 200


class Download(NamedTuple):
    name: str
    suffix: str
    text: str


@dataclass(frozen=True)
class Origin:
    """Where some tables come from, as their files say it."""

    stem: str
    """The start of each file's name."""
    caption: str
    """What follows a table's title in Markdown and LaTeX."""
    columns: Mapping[str, str]
    """The columns that each CSV file gains, after its own."""

    @classmethod
    def of_store(cls, title: str, store: Snapshot, tested_on: Snapshot) -> "Origin":
        columns = {"model": model_of(store), "data_set": data_set_of(store)}
        if tested_on is not store:
            columns["tested_model"] = model_of(tested_on)
            columns["tested_data_set"] = data_set_of(tested_on)
        return cls(_file_stem(title), title, columns)

    @classmethod
    def of_stores(cls, stores: Sequence[Snapshot]) -> "Origin":
        """Name several stores. The tables that compare them say which figure is whose."""
        models = dict.fromkeys(PurePosixPath(model_of(store)).name for store in stores)
        data_sets = dict.fromkeys(map(data_set_of, stores))
        stem = _file_stem(f"{'+'.join(models)} on {'+'.join(data_sets)}")
        return cls(stem, f"{', '.join(models)} on {', '.join(data_sets)}", {})

    def downloads(self, block: ReportBlock) -> list[Download]:
        """Return a block's files. A chart or a list of rows has none."""
        if not isinstance(block, ResultTable | DataFile):
            return []
        named = (pl.repeat(text, pl.len()).alias(name) for name, text in self.columns.items())
        data = block.data.select(pl.all(), *named)
        if isinstance(block, DataFile):
            texts = {"csv": as_csv(data)}
        else:
            texts = replace(block, title=f"{block.title}; {self.caption}", data=data).files()
        return [Download(f"{self.stem}_{block.name}.{s}", s, text) for s, text in texts.items()]


def with_distinct_stems(origins: Sequence[Origin]) -> list[Origin]:
    """Number the stems that a file system would take for the same."""
    counts = Counter(origin.stem.casefold() for origin in origins)
    return [
        origin
        if counts[origin.stem.casefold()] == 1
        else replace(origin, stem=f"{origin.stem}_{n}")
        for n, origin in enumerate(origins, 1)
    ]


def _file_stem(title: str) -> str:
    """Keep the characters that every file system takes. A long title loses its middle."""
    stem = re.sub(r"[^\w.+]+", "-", title).strip("-.").encode()
    if len(stem) > _MAX_STEM_BYTES:
        half = _MAX_STEM_BYTES // 2
        stem = stem[:half] + b"---" + stem[-half:]
    return stem.decode(errors="ignore")
