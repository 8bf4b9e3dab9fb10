"""Assemble the report, and write it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from probestack.evaluate.decoders import compare_decoders
from probestack.evaluate.evaluation import AnyEvaluation, Evaluation, evaluate_probes
from probestack.evaluate.report.blocks import DataFile, parts_of
from probestack.evaluate.report.charts import transfer_chart
from probestack.evaluate.report.comparisons import overview, stores_table, telling_folder, transfer
from probestack.evaluate.report.downloads import Origin, with_distinct_stems
from probestack.evaluate.report.ranking import rank_stores
from probestack.evaluate.report.rendering import render_page
from probestack.evaluate.report.sections import Section
from probestack.evaluate.report.span_runs import span_transfer
from probestack.evaluate.report.summary import source_digest, titled, titles
from probestack.evaluate.results import describe_run, sources_of
from probestack.evaluate.spans.evaluation import SpanEvaluation
from probestack.evaluate.table import ResultTable
from probestack.progress import note
from probestack.store.files import replace_file
from probestack.store.reader import Store, warn_if_unfinished
from probestack.store.run_choice import detection_runs, main_runs
from probestack.store.snapshot import Snapshot


@dataclass(frozen=True)
class Report:
    """The contents of a report: a section for each store, and one that compares several."""

    heading: str
    sections: list[Section]
    comparison: Section | None
    decoders: ResultTable | None
    """The comparison's table of decoders, which the terminal shows too."""
    digest: str

    @classmethod
    def of(
        cls,
        evaluations: Sequence[AnyEvaluation],
        untrained: Sequence[Snapshot] = (),
        labels: str | None = None,
    ) -> "Report":
        """Build a report. `untrained` stores have no probe run, and only compare decoders."""
        by_title = titled(evaluations, untrained)
        snapshots = [*(sources_of(each)[0] for each in evaluations), *untrained]
        stores = dict(zip(titles(snapshots), snapshots, strict=True))
        sections = [Section.of(title, evaluation) for title, evaluation in by_title.items()]
        origins = with_distinct_stems([section.origin for section in sections])
        decoders = compare_decoders(stores, labels)
        only_targets = evaluations and all(each.target for each in evaluations)
        return cls(
            "Probes" if only_targets else "Hallucination detection",
            [
                replace(section, origin=origin, hint=_hint(evaluation, snapshots))
                for section, origin, evaluation in zip(sections, origins, evaluations, strict=True)
            ],
            _comparison(sections, by_title, stores, decoders) if len(stores) > 1 else None,
            decoders,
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
        writer: str | None = None,
    ) -> "Report":
        """Evaluate the stores at these locations, and build their report."""
        stores = [Snapshot.open(location) for location in locations]
        decoders = {store.manifest.recipe.decoding.decoder for store in stores}
        compared = "greedy" in decoders and len(decoders) > 1
        runs_of = main_runs if name else detection_runs
        untrained = [store for store in stores if compared and not runs_of(store.files)]
        for store in untrained:
            warn_if_unfinished(store)
        evaluate = partial(
            evaluate_probes,
            name=name,
            labels=labels,
            on=on,
            by=by,
            other_model=other_model,
            writer=writer,
        )
        evaluations = [evaluate(Store(store)) for store in stores if store not in untrained]
        for each in evaluations:
            note(describe_run(each))
        return cls.of(evaluations, untrained, labels)

    def html(self) -> str:
        sections = {f"store-{n}": section for n, section in enumerate(self.sections, 1)}
        lead = {"across-stores": self.comparison} if self.comparison else {}
        return render_page(self.heading, lead | sections, self.digest)

    def write_tables(self, folder: Path) -> None:
        """Write every table to a folder. An interruption leaves each file whole, old or new."""
        for name, text in self._table_files():
            replace_file(folder / name, text.encode())

    def _table_files(self) -> Iterator[tuple[str, str]]:
        """Yield each file under its download's name, and under the numbered one of release 1."""
        numbered = {f"{n}-": section for n, section in enumerate(self.sections, 1)}
        lead = {"": self.comparison} if self.comparison else {}
        for prefix, section in (lead | numbered).items():
            for block in section.blocks:
                if isinstance(block, ResultTable | DataFile):
                    for download in section.origin.downloads(block):
                        yield download.name, download.text
                        yield f"{prefix}{block.name}.{download.suffix}", download.text


def _hint(evaluation: AnyEvaluation, stores: Sequence[Snapshot]) -> str:
    folder, target = telling_folder(sources_of(evaluation)[0], stores), evaluation.target
    return ", ".join(filter(None, [folder and f"under {folder}", target and f"target {target}"]))


def _comparison(
    sections: Sequence[Section],
    evaluations: Mapping[str, AnyEvaluation],
    stores: Mapping[str, Snapshot],
    decoders: ResultTable | None,
) -> Section:
    ranking, verdict = rank_stores({s.title: s.contender for s in sections if s.contender})
    # A store without a probe run has no section of its own to say this.
    untrained = list(stores.items())[len(evaluations) :]
    verdict += [f"Caution: {title} is unfinished." for title, each in untrained if each.unfinished]
    detectors = {title: e for title, e in evaluations.items() if isinstance(e, Evaluation)}
    on_their_own = all(own is other for own, _, other in map(sources_of, evaluations.values()))
    across = transfer(detectors) if len(detectors) > 1 and on_their_own else None
    finders = {title: e for title, e in evaluations.items() if isinstance(e, SpanEvaluation)}
    of_spans = span_transfer(finders) if on_their_own else None
    parts = parts_of(
        ("Ranking", [ranking]),
        ("Decoders", [decoders]),
        ("Stores", [stores_table(stores, list(evaluations.values()))]),
        ("Methods", [overview(evaluations) if len(evaluations) > 1 else None]),
        ("Transfer", [across and transfer_chart(across.data), across, of_spans]),
    )
    origin = Origin.of_stores(list(stores.values()))
    return Section("All stores", origin, parts, verdict=verdict)
