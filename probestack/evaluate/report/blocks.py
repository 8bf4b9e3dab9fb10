"""Define what a report is made of. A section has parts, and each part is a list of blocks.

The page draws each block, explains its acronyms, and names its downloads after the section's store.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from probestack.evaluate.table import ResultTable


class Extent(NamedTuple):
    """The range of a chart's data on one scale. Charts that name the same scale share it."""

    scale: str
    low: float
    high: float


@dataclass(frozen=True)
class Chart:
    """A Vega-Lite specification that contains its data. `charts.styled_chart` makes one."""

    title: str
    note: str
    spec: dict[str, Any]
    extent: Extent | None = None
    """If it is given, the specification reads its scale's domain from the parameter `extent`."""


@dataclass(frozen=True)
class DataFile:
    """A table that is too long to be shown, and is only offered as CSV."""

    name: str
    """The last word of its file's name."""
    title: str
    data: pl.DataFrame


@dataclass(frozen=True)
class SearchableRows:
    """Rows that a reader can search, filter and sort, which a script in `assets` draws.

    The script passes `name` and a function that makes a row's cells to `showRowLists`.
    """

    name: str
    title: str
    note: str
    headings: Sequence[str]
    rows: list[dict[str, Any]]
    """The rows as JSON. Each has `kinds`, the keys of the filters that it passes."""
    filters: Mapping[str, str]
    """The title of each filter, by its key."""
    orders: Mapping[str, str]
    """The title of each order, by the number that it sorts the rows by. A minus sign reverses it.

    The list starts in the first. An empty key keeps the rows as they are.
    """
    switches: Mapping[str, str] = field(default_factory=dict)
    """The title of each checkbox, by the class that it gives the list while it is ticked."""


ReportBlock = ResultTable | Chart | DataFile | SearchableRows


@dataclass(frozen=True)
class SectionPart:
    """Some blocks under one heading, which the section's bar links to."""

    title: str
    blocks: Sequence[ReportBlock]

    @property
    def slug(self) -> str:
        return self.title.lower().replace(" ", "-")


class Headline(NamedTuple):
    """The figure that a section leads with. Tables highlight the row of its method."""

    value: float
    metric: str
    method: str


def parts_of(*titled: tuple[str, Sequence[ReportBlock | None]]) -> list[SectionPart]:
    """Make a part of each title and its blocks, without the blocks that are None or empty parts."""
    parts = (SectionPart(title, [block for block in blocks if block]) for title, blocks in titled)
    return [part for part in parts if part.blocks]
