"""Span detection in five folds by source, within each store and from each store to the others.

    python benchmarks/spans.py STORE [STORE ...]

Each fold trains a default run on the other four fifths of the sources, so that every answer is
tested once. Another store's answers get the detector and thresholds of the same fold unchanged.
"""

import argparse
from itertools import product
from pathlib import Path

import polars as pl

from probestack.evaluate.spans.comparison import FOLD, measure_spans
from probestack.evaluate.spans.predictions import own_predictions, rated_elsewhere
from probestack.evaluate.spans.tables import SpanTables
from probestack.store.reader import current_run
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes

N_FOLDS = 5


def fold_runs(store: str) -> list[ProbeRun]:
    # A group is the hash of a source, in hexadecimal.
    fold = f"""('0x' || left("group", 8))::bigint % {N_FOLDS}"""
    names = [train_probes(store, test_where=f"{fold} = {n}", workers=1) for n in range(N_FOLDS)]
    return [current_run(Snapshot.open(store), name) for name in names]


def predictions(trained: Snapshot, run: ProbeRun, tested: Snapshot, own: ProbeRun) -> pl.DataFrame:
    if tested is trained:
        return own_predictions(trained, run)
    return rated_elsewhere(trained, run, tested, own.rows.filter(split="test"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+")
    stores = parser.parse_args().stores
    runs = {store: fold_runs(store) for store in stores}
    snapshots = {store: Snapshot.open(store) for store in stores}
    for first, second in product(stores, repeat=2):
        folds = (
            predictions(snapshots[first], run, snapshots[second], own)
            for run, own in zip(runs[first], runs[second], strict=True)
        )
        measured = measure_spans(
            pl.concat(each.with_columns(pl.lit(n).alias(FOLD)) for n, each in enumerate(folds))
        )
        print(f"\nTrained on {Path(first).name}, tested on {Path(second).name}")
        tables, methods = SpanTables(runs[second][0].spec.labels), measured.methods
        for table in tables.spans(methods), tables.answers(methods), tables.ranking(methods):
            print(table.text(), end="\n\n")
        print(tables.calibration(measured.calibration).text())


if __name__ == "__main__":
    main()
