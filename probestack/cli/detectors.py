"""The commands that judge a probe run and put it to use. None imports Dask or Prefect."""

import sys
from pathlib import Path
from typing import Literal

from probestack.cli.flags import Switch
from probestack.errors import ConfigError
from probestack.progress import note


def evaluate(
    store: str,
    /,
    *,
    name: str | None = None,
    labels: str | None = None,
    on: str | None = None,
    by: str | None = None,
    json: Switch = False,
) -> None:
    """Print a probe run's verdict and tables. Nothing is retrained.

    Args:
        store: A folder or an s3:// URL.
        name: The probe run. By default the newest.
        labels: A label set to hold the scores against, in place of the run's.
        on: Another store of the same model to test on.
        by: A column, or an SQL expression over the samples, to break the AUROC down by.
        json: Print the table of methods as JSON; with --by, each has its breakdown.
    """
    import polars as pl

    from probestack.evaluate.evaluation import evaluate_probes
    from probestack.formats import as_json

    found = evaluate_probes(store, name=name, labels=labels, on=on, by=by)
    table = found.methods
    if found.breakdown is not None:
        nested = found.breakdown.group_by("method").agg(breakdown=pl.struct(pl.exclude("method")))
        table = table.join(nested, "method", maintain_order="left")
    sys.stdout.write(as_json(table) if json else f"{found}\n")


def report(
    store: str,
    /,
    *other_stores: str,
    out: Path = Path("report.html"),
    name: str | None = None,
    labels: str | None = None,
    by: str | None = None,
    tables: Path | None = None,
) -> None:
    """Write one HTML file about the probe runs of some stores. It works offline.

    Args:
        store: A folder or an s3:// URL.
        other_stores: More of them, to compare. To compare decoders, they need no probe run.
        out: The file, whose name ends in .html.
        name: The probe run in each store. By default the newest.
        labels: A label set to hold the scores against, in place of each run's.
        by: A column, or an SQL expression over the samples, to break the AUROC down by.
        tables: A folder to write each table to, as CSV, Markdown and LaTeX.
    """
    if out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"The report is one HTML file, so --out must end in .html, not be {out}.")
    from probestack.evaluate.report.page import Report

    made = Report.of_stores(list(dict.fromkeys([store, *other_stores])), name, labels, by)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(made.html(), encoding="utf-8")
    if tables:
        made.write_tables(tables)
    if made.decoders:
        print(made.decoders.text())
    note(f"The report is {out}")


def export(store: str, /, *, out: str, name: str | None = None, method: str | None = None) -> None:
    """Save one method of a probe run as a small folder, which `ask` can use without the store.

    Args:
        store: A folder or an s3:// URL.
        out: A new folder, or an s3:// URL.
        name: The probe run. By default the newest.
        method: A method that `evaluate` lists. By default fused.
    """
    from probestack.detector.export import export_detector
    from probestack.store.snapshot import Snapshot

    export_detector(Snapshot.open(store), out, name, method)


def ask(
    detector: str,
    question: str,
    /,
    *more_questions: str,
    context: str | None = None,
    max_error: float | None = None,
    skip_early: Switch = False,
    model: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    json: Switch = False,
) -> None:
    """Answer questions, each with the probability that its answer is hallucinated.

    Args:
        detector: What `export` wrote.
        question: In quotes.
        more_questions: Each in quotes.
        context: A text that the questions are about.
        max_error: Abstain so that at most this share of answers was wrong on validation rows.
        skip_early: Do not decode an answer that fused-early expects to be hallucinated.
        model: The model's folder, if it was one and has moved.
        dtype: What the model computes in. By default the same as for training.
        json: Print JSON.
    """
    from probestack.detector.inference import Detector
    from probestack.formats import as_json, text_table

    questions = [question, *more_questions]
    if not any(len(text.split()) > 1 for text in questions):
        note("Each argument is asked as a question: put one of several words in quotes.")
    answers = Detector.load(detector, model=model, dtype=dtype).ask(
        questions, context, max_error=max_error, skip_early=skip_early
    )
    if json:
        sys.stdout.write(as_json(answers))
        return
    rows = [
        [f"{probability:.3f}", _outcome(*flags), asked, response or ""]
        for asked, response, probability, *flags in answers.iter_rows()
    ]
    print(text_table(["P(hallucinated)", "Verdict", "Question", "Answer"], rows))


def _outcome(flagged: bool, abstained: bool, skipped: bool) -> str:
    if abstained:
        return "skipped" if skipped else "abstained"
    return "flagged" if flagged else "trusted"


COMMANDS = (evaluate, report, export, ask)
