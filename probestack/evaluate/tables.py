"""The tables of an evaluation, as the terminal and the report show them."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import polars as pl

from probestack.evaluate.measures import REFERENCE
from probestack.evaluate.methods import main_method, site_text
from probestack.evaluate.table import Cell, Table, bracketed
from probestack.text_table import printable

if TYPE_CHECKING:
    from probestack.evaluate.evaluation import Evaluation

_ABBREVIATIONS = {
    "residual": "LAY",
    "mlp": "MLP",
    "attention": "AH",
    "last": "LT",
    "prompt_last": "PLT",
    "least_likely": "LLT",
    "max": "MAX",
}
AUROC: dict[str, Cell] = {
    "AUROC": "{auroc:.3f}",
    "95% interval": "{auroc_low:.3f} to {auroc_high:.3f}",
}
_SPREAD: dict[str, Cell] = {
    "Method": "{method}",
    "Runs": "{runs}",
    "Mean": "{mean:.3f}",
    "Deviation": "{deviation:.3f}",
    "Least": "{least:.3f}",
    "Most": "{most:.3f}",
}


def evaluation_text(evaluation: "Evaluation") -> str:
    heading = f"{evaluation.model}, probe run '{evaluation.run}' in {evaluation.store}"
    if evaluation.tested_on != evaluation.store:
        heading += f", tested on {evaluation.tested_on}"
    opening = "\n".join(map(printable, [heading, *evaluation.verdict]))
    return "\n\n".join([opening, *(table.text() for table in tables_of(evaluation))])


def tables_of(evaluation: "Evaluation") -> Iterator[Table]:
    labels = f"labels '{evaluation.labels}'"
    yield _methods(evaluation.methods, labels)
    yield _further_metrics(evaluation.methods, labels)
    if len(evaluation.sites):
        yield _sites(evaluation.sites, labels)
    yield _statistics(evaluation.statistics, labels)
    if evaluation.costs is not None:
        yield _costs(evaluation.costs, labels)
    if evaluation.tokens is not None:
        yield _tokens(evaluation.tokens, labels)
    if evaluation.breakdown is not None:
        yield _breakdown(evaluation.breakdown, f"{evaluation.by}: test AUROC, {labels}")
    if evaluation.repeats is not None:
        yield Table("repeats", f"Over splits: test AUROC, {labels}", evaluation.repeats, _SPREAD)
    if evaluation.shuffles is not None:
        title = f"Control: test AUROC after shuffling the {labels}"
        yield Table(
            "shuffles", title, evaluation.shuffles, _SPREAD, "Each mean should be near 0.5."
        )


def _abbreviated(column: str) -> Cell:
    return lambda row: f"{row[column]} ({_ABBREVIATIONS.get(row[column], '')})".removesuffix(" ()")


def _methods(methods: pl.DataFrame, labels: str) -> Table:
    def gain(row: Mapping[str, Any]) -> str:
        return "" if row["method"] == REFERENCE else bracketed("over_ma", "+").format_map(row)

    paired: dict[str, Cell] = {f"Against {REFERENCE}, paired": gain}
    columns: dict[str, Cell] = {
        "Method": "{method}",
        **AUROC,
        **(paired if REFERENCE in methods["method"] else {}),
        "Macro-F1": "{macro_f1:.3f}",
        "Score": "{description}",
    }
    return Table(
        "methods", f"Table 1. Methods: test AUROC and macro-F1, {labels}", methods, columns
    )


def _further_metrics(methods: pl.DataFrame, labels: str) -> Table:
    columns = {
        "Method": "{method}",
        "AUPRC": bracketed("auprc"),
        "Macro-F1": bracketed("macro_f1"),
        "Brier score": bracketed("brier"),
        "Calibration error": "{calibration_error:.3f}",
        "Mean risk": "{mean_risk:.3f}",
    }
    title = f"Further test metrics (with 95% intervals), {labels}"
    return Table("metrics", title, methods, columns, "In the last three, lower is better.")


def _sites(sites: pl.DataFrame, labels: str) -> Table:
    columns: dict[str, Cell] = {
        **({"Probe": "{kind}"} if sites["kind"].n_unique() > 1 else {}),
        "Component": _abbreviated("component"),
        "Position": _abbreviated("position"),
        "Best site": site_text,
        **AUROC,
        "Macro-F1": "{macro_f1:.3f}",
        "Sites": "{sites:,}",
        "Mean AUROC": "{mean_auroc:.3f}",
        "Mean F1": "{mean_macro_f1:.3f}",
    }
    title = f"Table 2. Components by positions: test AUROC and macro-F1, {labels}"
    note = "The best site is the one of highest validation macro-F1."
    return Table("sites", title, sites, columns, note)


def _statistics(statistics: pl.DataFrame, labels: str) -> Table:
    counted = "rows", "right", "hallucinated", "abstained", "no_verdict"
    columns = {
        "Split": "{split}",
        **{name.capitalize().replace("_", " "): f"{{{name}:,}}" for name in counted},
        "Share right": "{share_right:.1%}",
    }
    return Table("data", f"Table 3. The data: answers by verdict, {labels}", statistics, columns)


def _costs(costs: pl.DataFrame, labels: str) -> Table:
    columns: dict[str, Cell] = {
        "Method": "{method}",
        **AUROC,
        "Model passes": "{passes:.1f}",
        "Helper passes": "{helper_passes:.1f}",
    }
    note = (
        "Forward passes a question: one for the prompt, each answer token and each distinct pair."
    )
    return Table("costs", f"Cost and test AUROC, {labels}", costs, columns, note)


def _tokens(tokens: pl.DataFrame, labels: str) -> Table:
    columns: dict[str, Cell] = {
        "Tokens seen": "{tokens_seen}",
        "Answers complete": "{share_complete:.0%}",
        "Best site": site_text,
        **AUROC,
        "Mean AUROC": "{mean_auroc:.3f}",
    }
    title = f"By answer tokens seen: test AUROC of {tokens['component'][0]} probes, {labels}"
    return Table("tokens", title, tokens, columns)


def _breakdown(breakdown: pl.DataFrame, title: str) -> Table:
    shown = main_method(breakdown["method"].unique(maintain_order=True).to_list()), REFERENCE, "PE"
    columns = {
        "Value": "{value}",
        "Rows": "{rows:,}",
        "Hallucinated": "{share_hallucinated:.0%}",
        "Method": "{method}",
        **AUROC,
    }
    data = breakdown.filter(pl.col("method").is_in(shown))
    return Table(
        "breakdown",
        f"By {title}",
        data,
        columns,
        "AUROC needs both classes in a value, and its interval five rows of each.",
    )
