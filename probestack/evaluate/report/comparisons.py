"""Build the tables that only the report has, which compare stores and label sets."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations, product, zip_longest
from pathlib import PurePosixPath

import polars as pl

from probestack.errors import DataError, ModelError
from probestack.evaluate.evaluation import AnyEvaluation, Evaluation, run_under_test
from probestack.evaluate.held_out import transfer_test_rows
from probestack.evaluate.measures import compare_methods
from probestack.evaluate.report.summary import decoder_of
from probestack.evaluate.results import data_set_of, main_metric_of, model_of, sources_of
from probestack.evaluate.selection import main_method
from probestack.evaluate.table import CellFormat, ResultTable
from probestack.evaluate.tables import AUROC
from probestack.store.labels import label_set_names
from probestack.store.snapshot import Snapshot


def stores_table(
    stores: Mapping[str, Snapshot], evaluations: Sequence[AnyEvaluation]
) -> ResultTable:
    """Say what each store is. The first ones have the evaluations, and the others no probe run."""
    snapshots = list(stores.values())
    data = pl.DataFrame(
        {
            "number": number,
            "store": title,
            "model": model_of(store),
            "data_set": data_set_of(store),
            "folder": telling_folder(store, snapshots),
            "revision": store.manifest.recipe.model.revision,
            "dtype": store.manifest.recipe.model.dtype,
            "prompt": store.manifest.recipe.prompt.describe(),
            "decoder": decoder_of(store),
            "labels": evaluation and evaluation.labels,
            "run": evaluation and evaluation.run,
            "target": evaluation and evaluation.target,
        }
        for number, ((title, store), evaluation) in enumerate(
            zip_longest(stores.items(), evaluations), 1
        )
    )
    columns = {
        "Store": "{number}. {store}",
        **({"Under the folder": "{folder}"} if data["folder"].count() else {}),
        "Model": "{model}, {dtype}",
        "Prompt": "{prompt}",
        "Decoder": "{decoder}",
        "Labels": "{labels}",
        **({"Target": "{target}"} if data["target"].count() else {}),
        "Probe run": "{run}",
    }
    return ResultTable("stores", "The stores", data, columns)


def telling_folder(store: Snapshot, stores: Sequence[Snapshot]) -> str | None:
    """Return the name of the nearest folder that tells a store from any others of its name."""
    model = PurePosixPath(model_of(store)).name
    alike = {
        PurePosixPath(each.files.location).parts[::-1]
        for each in stores
        if (PurePosixPath(model_of(each)).name, data_set_of(each)) == (model, data_set_of(store))
    }
    own, telling = PurePosixPath(store.files.location).parts[::-1], []
    for depth, name in enumerate(own):
        if (same := {parts for parts in alike if parts[depth : depth + 1] == (name,)}) != alike:
            telling.append(name)
        alike = same
    return ", ".join(reversed(telling)) or None


def overview(evaluations: Mapping[str, AnyEvaluation]) -> ResultTable:
    """Tabulate each method's main metric in each store, as the paper's first table does."""
    parts, columns, measured = [], dict[str, CellFormat](Method="{method}"), dict[str, None]()
    key: dict[str, str] = {}
    for n, (title, evaluation) in enumerate(evaluations.items(), 1):
        store = sources_of(evaluation)[0]
        key |= {f"store_{n}": title, f"model_{n}": model_of(store)}
        key |= {f"data_set_{n}": data_set_of(store), f"labels_{n}": evaluation.labels}
        main, metric = main_metric_of(evaluation)
        figures = pl.selectors.starts_with(main).name.suffix(f"_{n}")
        parts.append(evaluation.methods.select("method", figures))
        subject = f"'{evaluation.target or evaluation.labels}'"
        if not isinstance(evaluation, Evaluation):
            subject = f"{metric} of {subject}"
        cell = f"{{{main}_{n}:.3f}} ({{{main}_low_{n}:.3f}} to {{{main}_high_{n}:.3f}})"
        columns[f"{n}. {title}, {subject}"] = cell
        measured[metric] = None
    data = parts[0]
    for part in parts[1:]:
        data = data.join(part, "method", "full", coalesce=True, maintain_order="left_right")
    data = data.with_columns(pl.lit(text).alias(name) for name, text in key.items())
    title = f"Methods by stores: test {' or '.join(measured)} with 95% intervals"
    return ResultTable("overview", title, data, columns)


def transfer(evaluations: Mapping[str, Evaluation]) -> ResultTable | None:
    """Test each store's main method on each store of its model. Return None if none share one."""
    rows = []
    for (source, trained), (target, evaluation) in product(evaluations.items(), repeat=2):
        tested, other = run_under_test(trained), run_under_test(evaluation).snapshot
        # A pair is skipped if its models differ, or the target's test questions were trained on.
        with suppress(ModelError, DataError):
            other.require_model_of(tested.snapshot)
            name, held_out = main_method(list(tested.rules)), tested.held_out
            inputs = tested.rules[name].inputs
            if source != target:
                held_out = transfer_test_rows(
                    tested.snapshot, tested.run, other, evaluation.labels, inputs
                )
            if not held_out.values.keys() >= set(inputs):
                continue
            measured = compare_methods({name: tested.rules[name]}, held_out)
            details = {"labels": evaluation.labels, "rows": len(held_out.rows)}
            figures = measured.select("method", "^auroc.*$").row(0, named=True)
            origin = {"model": model_of(other), "trained_data_set": data_set_of(tested.snapshot)}
            origin["tested_data_set"] = data_set_of(other)
            rows.append({"trained_on": source, "tested_on": target} | details | figures | origin)
    if len(rows) == len(evaluations):
        return None
    names = "trained_on", "tested_on", "labels", "rows", "method"
    columns = {name.capitalize().replace("_", " "): f"{{{name}}}" for name in names}
    note = (
        "On another store's stored test split, without the questions that were trained on. A pair "
        "is missing if none is left, or if that store lacks sites that the method reads."
    )
    return ResultTable(
        "transfer", "Transfer: test AUROC", pl.DataFrame(rows), columns | AUROC, note
    )


def label_agreement(snapshot: Snapshot) -> ResultTable | None:
    """Tabulate the agreement of each pair of label sets. Return None if there is only one set."""
    verdicts = {
        name: snapshot.labelled(name).filter(draw=0).select("hallucinated").collect().to_series()
        for name in label_set_names(snapshot.files)
    }
    if len(verdicts) < 2:
        return None
    data = pl.concat(
        _agreement(verdicts[first], verdicts[second]).select(
            pl.lit(first).alias("first"), pl.lit(second).alias("second"), pl.all()
        )
        for first, second in combinations(verdicts, 2)
    )
    columns = {
        "First": "{first}",
        "Second": "{second}",
        "Rows": "{rows:,}",
        "Agree": "{agreement:.1%}",
        "Cohen's kappa": "{kappa:.3f}",
        "Only the first says hallucinated": "{only_first:,}",
        "Only the second": "{only_second:,}",
    }
    note = "Over the rows of all splits that have both verdicts."
    return ResultTable("labels", "Agreement between label sets", data, columns, note)


def _agreement(first: pl.Series, second: pl.Series) -> pl.DataFrame:
    a, b = pl.col("a"), pl.col("b")
    agreement = (a == b).mean()
    by_chance = a.mean() * b.mean() + (~a).mean() * (~b).mean()
    return (
        pl.DataFrame({"a": first, "b": second})
        .drop_nulls()
        .select(
            rows=pl.len(),
            agreement=agreement,
            kappa=((agreement - by_chance) / (1 - by_chance)).fill_nan(None),
            only_first=(a & ~b).sum(),
            only_second=(b & ~a).sum(),
        )
    )
