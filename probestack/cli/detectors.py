"""Define the commands that evaluate and export a probe run. None imports Dask or Prefect."""

import sys
from pathlib import Path

from probestack.cli.flags import RunName, Switch
from probestack.config.base import expand_home
from probestack.errors import ConfigError
from probestack.progress import note


def evaluate(
    store: str,
    /,
    *,
    name: RunName = None,
    by: str | None = None,
    labels: str | None = None,
    on: str | None = None,
    other_model: Switch = False,
    writer: str | None = None,
    json: Switch = False,
) -> None:
    """Print a probe run's verdict and tables. Nothing is retrained.

    Example:

    ```sh
    probestack evaluate runs/trivia --by topic
    ```

    Args:
        store: The store's folder or s3:// URL.
        name: The name of the probe run. The default is the newest without a target.
        by: A column, or an SQL expression over the samples, to break the results down by.
        labels: A label set to evaluate the scores against, instead of the run's.
        on: Another store of the same model to test on.
        other_model: Let --on be a store of another model or checkpoint of the same shape, and
            measure the paired change on the test rows that the two stores share.
        writer: For a span run, the column that says who wrote each answer. The default is one with
            a usual name, such as model.
        json: Print the table of methods as JSON. With --by, each method has its breakdown, and
            with --other-model its paired change.
    """
    import polars as pl

    from probestack.evaluate.evaluation import evaluate_probes
    from probestack.evaluate.results import describe_run
    from probestack.formats import as_json

    found = evaluate_probes(
        store, name=name, labels=labels, on=on, by=by, other_model=other_model, writer=writer
    )
    if json:
        note(describe_run(found))
    table = found.methods
    if found.changes is not None:
        table = table.join(found.changes, "method", "left", maintain_order="left")
    if found.breakdown is not None:
        nested = found.breakdown.group_by("method").agg(breakdown=pl.struct(pl.exclude("method")))
        table = table.join(nested, "method", maintain_order="left")
    sys.stdout.write(as_json(table) if json else f"{found}\n")


def report(
    store: str,
    /,
    *other_stores: str,
    out: Path = Path("report.html"),
    tables: Path | None = None,
    name: RunName = None,
    by: str | None = None,
    labels: str | None = None,
    on: str | None = None,
    other_model: Switch = False,
    writer: str | None = None,
) -> None:
    """Write one HTML file about the probe runs of some stores. It works offline.

    Example:

    ```sh
    probestack report runs/trivia runs/squad --out report.html --tables tables
    ```

    Args:
        store: The store's folder or s3:// URL.
        other_stores: More stores to compare. A comparison of decoders needs no probe runs.
        out: The file to write. Its name must end in .html.
        tables: A folder to write each table to, as CSV, Markdown and LaTeX.
        name: The probe run in each store. The default is the newest without a target.
        by: A column, or an SQL expression over the samples, to break the results down by.
        labels: A label set to evaluate the scores against, instead of each run's.
        on: Another store of the same model to test each run on.
        other_model: Let --on be a store of another model or checkpoint of the same shape, and
            show the paired change on the test rows that it shares with each store.
        writer: For span runs, the column that says who wrote each answer. The default is one with
            a usual name, such as model.
    """
    if out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"The report is one HTML file, so {out} must end in .html.")
    out, tables = expand_home(out), tables and expand_home(tables)
    from probestack.evaluate.report.page import Report
    from probestack.store.files import replace_file

    stores = list(dict.fromkeys([store, *other_stores]))
    made = Report.of_stores(stores, name, labels, by, on, other_model, writer)
    replace_file(out, made.html().encode())
    if tables:
        made.write_tables(tables)
        note(f"The tables are in {tables}")
    if made.decoders:
        print(made.decoders.text())
    note(f"The report is {out}")


def export(
    store: str,
    /,
    *,
    out: str,
    method: str | None = None,
    name: RunName = None,
    as_written: Switch = False,
) -> None:
    """Save one method of a probe run as a small folder, which `ask` can use without the store.

    Example:

    ```sh
    probestack export runs/trivia --out detectors/trivia
    ```

    Args:
        store: The store's folder or s3:// URL.
        out: The new folder or s3:// URL to save the detector to.
        method: One of the methods that `evaluate` lists. The default is fused.
        name: The name of the probe run. The default is the newest without a target.
        as_written: Let the detector rate a given answer as it is written. By default a detector of
            short answers first restates it in the model's own style, which takes longer.
    """
    from probestack.detector.export import export_detector
    from probestack.store.snapshot import Snapshot

    export_detector(Snapshot.open(store), out, name, method, as_written)


COMMANDS = (evaluate, report, export)
