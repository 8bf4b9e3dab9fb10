"""Assemble the report, and write it."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2
import vl_convert

from probestack.evaluate.decoders import compare_decoders
from probestack.evaluate.evaluation import AnyEvaluation, Evaluation, evaluate_probes
from probestack.evaluate.report.charts import transfer_chart
from probestack.evaluate.report.comparisons import overview, transfer
from probestack.evaluate.report.sections import Section
from probestack.evaluate.report.summary import source_digest, titled, titles
from probestack.evaluate.results import describe_run, sources_of
from probestack.evaluate.table import ResultTable
from probestack.progress import note
from probestack.store.files import replace_file
from probestack.store.reader import Store, warn_if_unfinished
from probestack.store.run_choice import detection_runs, main_runs
from probestack.store.snapshot import Snapshot


@dataclass(frozen=True)
class Report:
    """The contents of a report: a section for each store, and the comparisons between stores."""

    sections: list[Section]
    overview: ResultTable | None
    transfer: ResultTable | None
    decoders: ResultTable | None
    digest: str

    @classmethod
    def of(
        cls,
        evaluations: Sequence[AnyEvaluation],
        untrained: Sequence[Snapshot] = (),
        labels: str | None = None,
    ) -> "Report":
        """Build a report. `untrained` stores have no probe run, and only compare decoders."""
        by_title, sources = titled(evaluations), list(map(sources_of, evaluations))
        detectors = {title: e for title, e in by_title.items() if isinstance(e, Evaluation)}
        stores = [*(own for own, _, _ in sources), *untrained]
        on_their_own = all(other is own for own, _, other in sources)
        return cls(
            [Section.of(title, evaluation) for title, evaluation in by_title.items()],
            overview(by_title) if len(by_title) > 1 else None,
            transfer(detectors) if len(detectors) > 1 and on_their_own else None,
            compare_decoders(dict(zip(titles(stores), stores, strict=True)), labels),
            source_digest(evaluations, untrained),
        )

    @classmethod
    def of_stores(
        cls,
        locations: Sequence[str],
        name: str | None,
        labels: str | None,
        by: str | None,
        on: str | None = None,
        other_model: bool = False,
    ) -> "Report":
        """Evaluate the stores at these locations, and build their report."""
        stores = [Snapshot.open(location) for location in locations]
        decoders = {store.manifest.recipe.decoding.decoder for store in stores}
        compared = "greedy" in decoders and len(decoders) > 1
        runs_of = main_runs if name else detection_runs
        untrained = [store for store in stores if compared and not runs_of(store.files)]
        for store in untrained:
            warn_if_unfinished(store)
        evaluations = [
            evaluate_probes(
                Store(store), name=name, labels=labels, on=on, by=by, other_model=other_model
            )
            for store in stores
            if store not in untrained
        ]
        for each in evaluations:
            note(describe_run(each))
        return cls.of(evaluations, untrained, labels)

    @property
    def heading(self) -> str:
        only_targets = self.sections and all(section.target for section in self.sections)
        return "Probes" if only_targets else "Hallucination detection"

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
        """Write every table to a folder. An interruption leaves each file whole, old or new."""
        for name, text in self._table_files():
            replace_file(folder / name, text.encode())

    def _table_files(self) -> Iterator[tuple[str, str]]:
        tables = [("", self.overview), ("", self.transfer), ("", self.decoders)]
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
    """Bundle the report's script with vl-convert's copies of Vega, Vega-Lite and Vega-Embed."""
    return vl_convert.javascript_bundle(_asset("report.js"))
