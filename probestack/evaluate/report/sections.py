"""Build the report's section about one store."""

from dataclasses import dataclass
from itertools import starmap
from typing import Any

import polars as pl

from probestack.evaluate.evaluation import AnyEvaluation, Evaluation, run_under_test
from probestack.evaluate.held_out import RunUnderTest
from probestack.evaluate.report.charts import (
    Chart,
    change_chart,
    cost_chart,
    method_charts,
    site_charts,
    token_chart,
)
from probestack.evaluate.report.comparisons import label_agreement
from probestack.evaluate.report.letters import letter_table
from probestack.evaluate.report.target_charts import prediction_chart
from probestack.evaluate.results import sources_of, tables_of
from probestack.evaluate.selection import main_method
from probestack.evaluate.table import ResultTable
from probestack.evaluate.targets.evaluation import TargetEvaluation, target_test
from probestack.formats import as_csv
from probestack.methods.target_metrics import main_metric
from probestack.models.turns import Message, lettered
from probestack.store.runs import ProbeRun
from probestack.store.schema import with_optional_inputs
from probestack.store.snapshot import Snapshot

_MAX_ANSWERS = 5000
_MAX_REFERENCES = 5
_MAX_TEXT_LENGTH = 4000


@dataclass(frozen=True)
class Section:
    title: str
    target: str | None
    metric: tuple[str, str]
    """The column and the title of the headline figure."""
    details: list[str]
    verdict: list[str]
    main: dict[str, Any]
    """The headline method's row of metrics."""
    tables: list[ResultTable]
    agreement: ResultTable | None
    site_charts: list[Chart]
    method_charts: list[Chart]
    probes_csv: str
    answers: list[dict[str, Any]]
    n_tested: int

    @classmethod
    def of(cls, title: str, evaluation: AnyEvaluation) -> "Section":
        snapshot, run, tested_on = sources_of(evaluation)
        recipe, metric = snapshot.manifest.recipe, main_metric(run.target_type)
        if isinstance(evaluation, Evaluation):
            parts = _detection_parts(evaluation, metric)
        else:
            parts = _target_parts(evaluation, metric)
        return cls(
            title=title,
            target=evaluation.target,
            metric=metric,
            details=[
                _model_of(snapshot),
                recipe.prompt.describe(),
                recipe.decoding.describe(),
                f"probe run '{evaluation.run}'",
                *([] if tested_on is snapshot else [f"tested on {_model_of(tested_on)}"]),
            ],
            verdict=[*evaluation.verdict, *_cautions(snapshot, run, tested_on)],
            tables=[*tables_of(evaluation), *filter(None, [letter_table(tested_on)])],
            probes_csv=as_csv(evaluation.probes.with_columns(pl.selectors.float().round(4))),
            **parts,
        )


def _detection_parts(evaluation: Evaluation, metric: tuple[str, str]) -> dict[str, Any]:
    tested = run_under_test(evaluation)
    name = main_method(list(tested.rules))
    by_tokens = [] if evaluation.tokens is None else [token_chart(evaluation.tokens)]
    by_cost = [] if evaluation.costs is None else [cost_chart(evaluation.costs)]
    changes = evaluation.layer_changes
    by_change = [] if changes is None else [change_chart(changes)]
    by_site = site_charts(evaluation.probes, tested.validation.kind, metric)
    return {
        "main": evaluation.methods.row(by_predicate=pl.col("method") == name, named=True),
        "agreement": label_agreement(tested.held_out.snapshot),
        "site_charts": by_change + by_cost + by_site + by_tokens,
        "method_charts": method_charts(tested),
        "answers": _answers(tested, name),
        "n_tested": len(tested.held_out.rows),
    }


def _target_parts(evaluation: TargetEvaluation, metric: tuple[str, str]) -> dict[str, Any]:
    test, main = target_test(evaluation), evaluation.methods.row(0, named=True)
    return {
        "main": main,
        "agreement": None,
        "site_charts": site_charts(evaluation.probes, main["method"], metric),
        "method_charts": [prediction_chart(test)],
        "answers": [],
        "n_tested": len(test.rows),
    }


def _model_of(snapshot: Snapshot) -> str:
    model = snapshot.manifest.recipe.model
    return f"{model.name} at {model.revision[:19]}, {model.dtype}"


def _cautions(snapshot: Snapshot, run: ProbeRun, tested_on: Snapshot) -> list[str]:
    """Return the cautions that the terminal shows as warnings."""
    found = {
        "Caution: the store is unfinished.": snapshot.unfinished or tested_on.unfinished,
        "Caution: its rows or labels have changed since training.": snapshot.is_stale(run),
    }
    return [sentence for sentence, holds in found.items() if holds]


def _as_asked(question: str, choices: list[str] | None, messages: list[Message] | None) -> str:
    """Add the earlier turns and the choices, without which an answer such as "B" says nothing."""
    if messages and len(messages) > 1:
        question = "\n".join(f"{each['role']}: {each['content']}" for each in messages)
    return f"{question}\n{lettered(choices)}" if choices else question


def _answers(tested: RunUnderTest, method: str) -> list[dict[str, Any]]:
    """Return the rows of the searchable table of test answers."""
    rule = tested.rules[method]
    scores = rule.scores(tested.held_out.values)
    rows = with_optional_inputs(tested.held_out.samples())
    samples = rows.with_columns(
        question=pl.Series(starmap(_as_asked, rows["question", "choices", "messages"].rows())),
        probability=rule.probabilities(scores).round(3),
        flagged=scores >= rule.threshold,
        rank=pl.Series(rule.ranking(tested.held_out.values)).rank("dense"),
    )
    probabilities = pl.element().cast(float).exp().round(3)
    return (
        samples.head(_MAX_ANSWERS)
        .select(
            pl.col("id", "question", "response").str.head(_MAX_TEXT_LENGTH),
            pl.col("references").list.head(_MAX_REFERENCES),
            *("hallucinated", "probability", "flagged", "rank"),
            tokens="response_tokens",
            token_probabilities=pl.col("token_logprobs").list.eval(probabilities),
        )
        .to_dicts()
    )
