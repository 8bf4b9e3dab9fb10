"""What the report shows of one store."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from probestack.evaluate.evaluation import Evaluation, run_under_test, tables_of
from probestack.evaluate.held_out import RunUnderTest
from probestack.evaluate.report.charts import (
    Chart,
    cost_chart,
    method_charts,
    site_charts,
    token_chart,
)
from probestack.evaluate.report.comparisons import label_agreement
from probestack.evaluate.selection import main_method
from probestack.evaluate.table import ResultTable
from probestack.formats import as_csv

_MOST_ANSWERS = 5000
_MOST_REFERENCES = 5
_LONGEST_TEXT = 4000


@dataclass(frozen=True)
class Section:
    title: str
    facts: list[str]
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
    def of(cls, title: str, evaluation: Evaluation) -> "Section":
        study = run_under_test(evaluation)
        name, recipe = main_method(list(study.rules)), study.snapshot.manifest.recipe
        by_tokens = [] if evaluation.tokens is None else [token_chart(evaluation.tokens)]
        by_cost = [] if evaluation.costs is None else [cost_chart(evaluation.costs)]
        return cls(
            title=title,
            facts=[
                f"{recipe.model.name} at {recipe.model.revision[:19]}, {recipe.model.dtype}",
                recipe.prompt.describe(),
                recipe.decoding.describe(),
                f"probe run '{evaluation.run}'",
            ],
            verdict=[*evaluation.verdict, *_cautions(study)],
            main=evaluation.methods.row(by_predicate=pl.col("method") == name, named=True),
            tables=list(tables_of(evaluation)),
            agreement=label_agreement(study.snapshot),
            site_charts=by_cost + site_charts(evaluation.probes, study.evidence.kind) + by_tokens,
            method_charts=method_charts(study),
            probes_csv=as_csv(evaluation.probes.with_columns(pl.selectors.float().round(4))),
            answers=_answers(study, name),
            n_tested=len(study.trial.rows),
        )


def _cautions(study: RunUnderTest) -> list[str]:
    """What the terminal gets as warnings."""
    found = {
        "Caution: the store is unfinished.": study.snapshot.unfinished,
        "Caution: its rows or labels have changed since training.": study.snapshot.is_stale(
            study.run
        ),
    }
    return [sentence for sentence, holds in found.items() if holds]


def _answers(study: RunUnderTest, method: str) -> list[dict[str, Any]]:
    rule = study.rules[method]
    scores = rule.scores(study.trial.values)
    samples = study.trial.samples().with_columns(
        probability=rule.probabilities(scores).round(3), flagged=scores >= rule.threshold
    )
    chances = pl.element().cast(float).exp().round(3)
    return (
        samples.head(_MOST_ANSWERS)
        .select(
            pl.col("id", "question", "response").str.head(_LONGEST_TEXT),
            pl.col("references").list.head(_MOST_REFERENCES),
            *("hallucinated", "probability", "flagged"),
            tokens="response_tokens",
            chances=pl.col("token_logprobs").list.eval(chances),
        )
        .to_dicts()
    )
