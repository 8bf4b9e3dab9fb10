"""An evaluation as text."""

from typing import TYPE_CHECKING, Any

from probestack.text_table import text_table

if TYPE_CHECKING:
    from probestack.evaluate.evaluation import Evaluation

ABBREVIATIONS = {
    "residual": "LAY",
    "mlp": "MLP",
    "attention": "AH",
    "last": "LT",
    "prompt_last": "PLT",
    "least_likely": "LLT",
    "max": "MAX",
}


def tables_text(evaluation: "Evaluation") -> str:
    labels = f"labels '{evaluation.labels}'"
    sections = [
        f"{evaluation.model}, probe run '{evaluation.run}' in {evaluation.store}",
        f"Table 1. Methods: test AUROC and macro-F1, {labels}\n" + _methods(evaluation),
        f"Table 2. Components by positions: test AUROC and macro-F1, {labels}\n"
        "The best site is the one of highest validation macro-F1.\n" + _sites(evaluation),
        f"Table 3. The data: answers by verdict, {labels}\n" + _statistics(evaluation),
    ]
    return "\n\n".join(sections)


def _methods(evaluation: "Evaluation") -> str:
    return text_table(
        ["Method", "AUROC", "95% interval", "Macro-F1", ""],
        (
            [name, f"{auroc:.3f}", f"{low:.3f} to {high:.3f}", f"{macro_f1:.3f}", description]
            for name, auroc, low, high, macro_f1, description in evaluation.methods.iter_rows()
        ),
    )


def _sites(evaluation: "Evaluation") -> str:
    titles = ["Component", "Position", "Best site", "AUROC", "Macro-F1"]
    return text_table(
        [*titles, "Sites", "Mean AUROC", "Mean F1"],
        map(_site_row, evaluation.sites.iter_rows(named=True)),
    )


def _site_row(row: dict[str, Any]) -> list[str]:
    names = [
        f"{name} ({ABBREVIATIONS[name]})" if name in ABBREVIATIONS else name
        for name in (row["component"], row["position"])
    ]
    site = f"layer {row['layer']}" + ("" if row["head"] is None else f", head {row['head']}")
    best = [f"{row[metric]:.3f}" for metric in ("auroc", "macro_f1")]
    means = [f"{row[metric]:.3f}" for metric in ("mean_auroc", "mean_macro_f1")]
    return [*names, site, *best, f"{row['sites']:,}", *means]


def _statistics(evaluation: "Evaluation") -> str:
    return text_table(
        ["Split", "Rows", "Right", "Hallucinated", "Abstained", "No verdict", "Share right"],
        (
            [split, *(f"{count:,}" for count in counts), f"{share:.1%}"]
            for split, *counts, share in evaluation.statistics.iter_rows()
        ),
    )
