"""Lay out the tables of an evaluation, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from probestack.evaluate.measures import REFERENCE
from probestack.evaluate.selection import main_method
from probestack.evaluate.table import CellFormat, ResultTable, bracketed
from probestack.sites import describe_layer_and_head

_ABBREVIATIONS = {
    "residual": "LAY",
    "mlp": "MLP",
    "attention": "AH",
    "last": "LT",
    "prompt_last": "PLT",
    "least_likely": "LLT",
    "max": "MAX",
}
AUROC: dict[str, CellFormat] = {
    "AUROC": "{auroc:.3f}",
    "95% interval": "{auroc_low:.3f} to {auroc_high:.3f}",
}
SPREAD: dict[str, CellFormat] = {
    "Method": "{method}",
    "Runs": "{runs}",
    "Mean": "{mean:.3f}",
    "Deviation": "{deviation:.3f}",
    "Least": "{least:.3f}",
    "Most": "{most:.3f}",
}


def _best_site(row: Mapping[str, Any]) -> str:
    return describe_layer_and_head(row["layer"], row["head"])


def _abbreviated(column: str) -> CellFormat:
    return lambda row: f"{row[column]} ({_ABBREVIATIONS.get(row[column], '')})".removesuffix(" ()")


def methods_table(methods: pl.DataFrame, labels: str) -> ResultTable:
    def gain(row: Mapping[str, Any]) -> str:
        return "" if row["method"] == REFERENCE else bracketed("over_ma", "+").format_map(row)

    paired: dict[str, CellFormat] = {f"Against {REFERENCE}, paired": gain}
    columns: dict[str, CellFormat] = {
        "Method": "{method}",
        **AUROC,
        **(paired if REFERENCE in methods["method"] else {}),
        "Macro-F1": "{macro_f1:.3f}",
        "Score": "{description}",
    }
    return ResultTable(
        "methods", f"Table 1. Methods: test AUROC and macro-F1, {labels}", methods, columns
    )


def _change(metric: str, title: str) -> dict[str, CellFormat]:
    return {
        f"{title} before": f"{{{metric}_before:.3f}}",
        f"{title} after": f"{{{metric}_after:.3f}}",
        f"Change in {title}, paired": bracketed(f"{metric}_change", "+"),
    }


def changes_table(changes: pl.DataFrame, models: tuple[str, str], labels: str) -> ResultTable:
    columns = {"Method": "{method}", **_change("auroc", "AUROC"), **_change("macro_f1", "F1")}
    title = f"Change from {models[0]} to {models[1]}: methods, {labels}"
    note = "On the test questions that both stores have. F1 is macro-F1 at the run's thresholds."
    return ResultTable("changes", title, changes, columns, note)


def layer_changes_table(changes: pl.DataFrame, labels: str) -> ResultTable:
    """Show the layers of the array that MA reads, or else those of the first array."""
    arrays = changes.select("component", "position").rows()
    component, position = ("residual", "last") if ("residual", "last") in arrays else arrays[0]
    columns = {"Site": _best_site, **_change("auroc", "AUROC")}
    title = f"Change by layer: the probes of {component}, {position}, {labels}"
    note = "The report has the other components and positions, in a chart and in this table's CSV."
    shown = (pl.col("component") == component) & (pl.col("position") == position)
    return ResultTable("layer-changes", title, changes, columns, note * (len({*arrays}) > 1), shown)


def further_metrics_table(methods: pl.DataFrame, labels: str) -> ResultTable:
    columns = {
        "Method": "{method}",
        "AUPRC": bracketed("auprc"),
        "Macro-F1": bracketed("macro_f1"),
        "Brier score": bracketed("brier"),
        "Calibration error": "{calibration_error:.3f}",
        "Mean risk": "{mean_risk:.3f}",
    }
    title = f"Further test metrics (with 95% intervals), {labels}"
    return ResultTable("metrics", title, methods, columns, "In the last three, lower is better.")


def site_columns(sites: pl.DataFrame) -> dict[str, CellFormat]:
    """Return the columns that name each array and its best site."""
    return {
        **({"Probe": "{kind}"} if sites["kind"].n_unique() > 1 else {}),
        "Component": _abbreviated("component"),
        "Position": _abbreviated("position"),
        "Best site": _best_site,
    }


def sites_table(sites: pl.DataFrame, labels: str) -> ResultTable:
    columns: dict[str, CellFormat] = {
        **site_columns(sites),
        **AUROC,
        "Macro-F1": "{macro_f1:.3f}",
        "Sites": "{sites:,}",
        "Mean AUROC": "{mean_auroc:.3f}",
        "Mean F1": "{mean_macro_f1:.3f}",
    }
    title = f"Table 2. Components by positions: test AUROC and macro-F1, {labels}"
    note = "The best site is the one of highest validation macro-F1."
    return ResultTable("sites", title, sites, columns, note)


def statistics_table(statistics: pl.DataFrame, labels: str) -> ResultTable:
    counted = "rows", "right", "hallucinated", "abstained", "no_verdict"
    columns = {
        "Split": "{split}",
        **{name.capitalize().replace("_", " "): f"{{{name}:,}}" for name in counted},
        "Share right": "{share_right:.1%}",
    }
    return ResultTable(
        "data", f"Table 3. The data: answers by verdict, {labels}", statistics, columns
    )


def costs_table(costs: pl.DataFrame, labels: str) -> ResultTable:
    columns: dict[str, CellFormat] = {
        "Method": "{method}",
        **AUROC,
        "Model passes": "{passes:.1f}",
        "Helper passes": "{helper_passes:.1f}",
    }
    note = (
        "Forward passes a question: one for the prompt, each answer token and each distinct pair."
    )
    return ResultTable("costs", f"Cost and test AUROC, {labels}", costs, columns, note)


def tokens_table(tokens: pl.DataFrame, labels: str) -> ResultTable:
    columns: dict[str, CellFormat] = {
        "Tokens seen": "{tokens_seen}",
        "Answers complete": "{share_complete:.0%}",
        "Best site": _best_site,
        **AUROC,
        "Mean AUROC": "{mean_auroc:.3f}",
    }
    title = f"By answer tokens seen: test AUROC of {tokens['component'][0]} probes, {labels}"
    return ResultTable("tokens", title, tokens, columns)


def breakdown_table(breakdown: pl.DataFrame, title: str) -> ResultTable:
    shown = main_method(breakdown["method"].unique(maintain_order=True).to_list()), REFERENCE, "PE"
    columns = {
        "Value": "{value}",
        "Rows": "{rows:,}",
        "Hallucinated": "{share_hallucinated:.0%}",
        "Method": "{method}",
        **AUROC,
    }
    data = breakdown.filter(pl.col("method").is_in(shown))
    return ResultTable(
        "breakdown",
        f"By {title}",
        data,
        columns,
        "AUROC needs both classes in a value, and its interval five rows of each.",
    )


def repeats_table(repeats: pl.DataFrame, labels: str) -> ResultTable:
    return ResultTable("repeats", f"Over splits: test AUROC, {labels}", repeats, SPREAD)


def shuffles_table(shuffles: pl.DataFrame, labels: str) -> ResultTable:
    title = f"Control: test AUROC after shuffling the {labels}"
    return ResultTable("shuffles", title, shuffles, SPREAD, "Each mean should be near 0.5.")
