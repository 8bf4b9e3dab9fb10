"""Putting the report together, and writing it."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2
import vl_convert

from probestack.evaluate.evaluation import Evaluation
from probestack.evaluate.report.charts import transfer_chart
from probestack.evaluate.report.comparisons import overview, transfer
from probestack.evaluate.report.sections import Section
from probestack.evaluate.report.summary import source_digest, titles
from probestack.evaluate.table import Table


@dataclass(frozen=True)
class Report:
    sections: list[Section]
    overview: Table | None
    transfer: Table | None
    digest: str

    @classmethod
    def of(cls, evaluations: Sequence[Evaluation]) -> "Report":
        titled = dict(zip(titles(evaluations), evaluations, strict=True))
        sections = [Section.of(title, evaluation) for title, evaluation in titled.items()]
        several = len(sections) > 1
        return cls(
            sections,
            overview(titled) if several else None,
            transfer(titled) if several else None,
            source_digest(evaluations),
        )

    def html(self) -> str:
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        return environment.from_string(_asset("report.html.jinja")).render(
            report=self,
            transfer_chart=self.transfer and transfer_chart(self.transfer.data),
            style=_asset("report.css"),
            script=_script(),
            # The browser then runs this script and no other.
            script_hash=base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode(),
        )

    def write_tables(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self._table_files():
            (folder / name).write_text(text, encoding="utf-8")

    def _table_files(self) -> Iterator[tuple[str, str]]:
        tables = [("", self.overview), ("", self.transfer)]
        for number, section in enumerate(self.sections, 1):
            tables += [(f"{number}-", table) for table in (*section.tables, section.agreement)]
            yield f"{number}-probes.csv", section.probes_csv
        for prefix, table in tables:
            if table:
                yield from (
                    (f"{prefix}{table.name}.{s}", text) for s, text in table.files().items()
                )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def _script() -> str:
    """Ours, bundled with the copies of Vega, Vega-Lite and Vega-Embed inside vl-convert."""
    return vl_convert.javascript_bundle(_asset("report.js"))
