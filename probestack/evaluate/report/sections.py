"""Build the report's section about one store."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from probestack.evaluate.evaluation import AnyEvaluation, Evaluation, run_under_test
from probestack.evaluate.report.answers import answer_list, target_list
from probestack.evaluate.report.blocks import DataFile, Headline, ReportBlock, SectionPart, parts_of
from probestack.evaluate.report.charts import cost_chart, method_charts, token_chart
from probestack.evaluate.report.comparisons import label_agreement
from probestack.evaluate.report.downloads import Origin
from probestack.evaluate.report.letters import letter_table
from probestack.evaluate.report.ranking import Contender, detection_contender, target_contender
from probestack.evaluate.report.site_charts import change_chart, site_charts
from probestack.evaluate.report.span_answers import span_list
from probestack.evaluate.report.span_runs import span_charts, span_contender
from probestack.evaluate.report.summary import decoder_of
from probestack.evaluate.report.target_charts import prediction_chart
from probestack.evaluate.results import sources_of, tables_of
from probestack.evaluate.selection import BEST, main_method
from probestack.evaluate.spans.evaluation import SpanEvaluation, span_comparison
from probestack.evaluate.table import ResultTable
from probestack.evaluate.targets.evaluation import TargetEvaluation, target_test
from probestack.evaluate.targets.measures import best_probe
from probestack.methods.target_metrics import main_metric
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot


@dataclass(frozen=True)
class Section:
    """All that the page shows about one store, or about the comparison of several."""

    title: str
    origin: Origin
    parts: list[SectionPart]
    details: Sequence[str] = ()
    verdict: Sequence[str] = ()
    headline: Headline | None = None
    contender: Contender | None = None
    """What the store is ranked by among others."""
    hint: str = ""
    """What follows the title in the page's bars, to tell it from a like one."""

    @classmethod
    def of(cls, title: str, evaluation: AnyEvaluation) -> "Section":
        snapshot, run, tested_on = sources_of(evaluation)
        if isinstance(evaluation, Evaluation):
            contender, parts = detection_contender(evaluation), _detection_parts(evaluation)
        elif isinstance(evaluation, SpanEvaluation):
            contender, parts = span_contender(evaluation), _span_parts(evaluation)
        else:
            contender, parts = target_contender(evaluation), _target_parts(evaluation)
        return cls(
            title=title,
            origin=Origin.of_store(title, snapshot, tested_on),
            parts=parts,
            details=[
                _describe_model(snapshot),
                snapshot.manifest.recipe.prompt.describe(),
                decoder_of(snapshot),
                f"probe run '{evaluation.run}'",
                *([] if tested_on is snapshot else [f"tested on {_describe_model(tested_on)}"]),
            ],
            verdict=[*evaluation.verdict, *_cautions(snapshot, run, tested_on)],
            headline=contender.headline,
            contender=contender,
        )

    @property
    def blocks(self) -> list[ReportBlock]:
        return [block for part in self.parts for block in part.blocks]


class _Tables:
    """An evaluation's tables, which the parts of a section take by name."""

    def __init__(self, evaluation: AnyEvaluation) -> None:
        self._left = {table.name: table for table in tables_of(evaluation)}

    def take(self, *names: str) -> list[ResultTable]:
        return [self._left.pop(name) for name in names if name in self._left]

    def rest(self) -> list[ResultTable]:
        return self.take(*self._left)


def _detection_parts(evaluation: Evaluation) -> list[SectionPart]:
    tested, tables = run_under_test(evaluation), _Tables(evaluation)
    store, changes = tested.held_out.snapshot, evaluation.layer_changes
    by_cost = None if evaluation.costs is None else cost_chart(evaluation.costs)
    by_tokens = None if evaluation.tokens is None else token_chart(evaluation.tokens)
    by_change = None if changes is None else change_chart(changes)
    by_site = site_charts(evaluation.probes, tested.validation.kind, main_metric("binary"), BEST)
    thresholds: list[ReportBlock | None] = [*tables.take("thresholds"), *method_charts(tested)]
    change = [*tables.take("changes", "layer-changes"), by_change]
    sites: list[ReportBlock | None] = [
        *tables.take("sites"),
        *by_site,
        _probes(evaluation),
        *tables.take("tokens"),
        by_tokens,
    ]
    data = [*tables.take("data", "breakdown"), letter_table(store), label_agreement(store)]
    return parts_of(
        ("Methods", [*tables.rest(), by_cost]),
        ("Change", change),
        ("Thresholds", thresholds),
        ("Sites", sites),
        ("Data", data),
        ("Answers", [answer_list(tested, main_method(list(tested.rules)))]),
    )


def _target_parts(evaluation: TargetEvaluation) -> list[SectionPart]:
    test, tables = target_test(evaluation), _Tables(evaluation)
    kind, metric = evaluation.methods["method"][0], main_metric(test.target.type)
    by_site = site_charts(evaluation.probes, kind, metric, best_probe(test))
    predictions: list[ReportBlock | None] = [*tables.take("classes"), prediction_chart(test)]
    sites: list[ReportBlock | None] = [*tables.take("sites"), *by_site, _probes(evaluation)]
    data = [*tables.take("data", "breakdown"), letter_table(test.snapshot)]
    return parts_of(
        ("Methods", tables.rest()),
        ("Predictions", predictions),
        ("Sites", sites),
        ("Data", data),
        ("Rows", [target_list(test)]),
    )


def _span_parts(evaluation: SpanEvaluation) -> list[SectionPart]:
    comparison, tables = span_comparison(evaluation), _Tables(evaluation)
    curves: list[ReportBlock | None] = [*span_charts(comparison), *tables.take("calibration")]
    data = [
        *tables.take("writers", "breakdown", "data"),
        label_agreement(sources_of(evaluation)[2]),
    ]
    return parts_of(
        ("Methods", [*tables.rest(), _probes(evaluation, "Every token probe")]),
        ("Curves", curves),
        ("Data", data),
        ("Answers", [span_list(comparison.tested)]),
    )


def _probes(evaluation: AnyEvaluation, title: str = "Every probe, with its interval") -> DataFile:
    rounded = evaluation.probes.with_columns(pl.selectors.float().round(4))
    return DataFile("probes", title, rounded)


def _describe_model(snapshot: Snapshot) -> str:
    model = snapshot.manifest.recipe.model
    return f"{model.name} at {model.revision[:19]}, {model.dtype}"


def _cautions(snapshot: Snapshot, run: ProbeRun, tested_on: Snapshot) -> list[str]:
    """Return the cautions that the terminal shows as warnings."""
    found = {
        "Caution: the store is unfinished.": snapshot.unfinished or tested_on.unfinished,
        "Caution: its rows or labels have changed since training.": snapshot.is_stale(run),
    }
    return [sentence for sentence, holds in found.items() if holds]
