"""Measure a wide model, a million rows, and what ten times the rows cost.

    python benchmarks/scale.py wide FOLDER      21 GB of disk
    python benchmarks/scale.py long FOLDER
    python benchmarks/scale.py counts FOLDER    only `info` and `query` on the store of `long`
    python benchmarks/scale.py growth FOLDER
    python benchmarks/scale.py spans FOLDER     27 GB of disk

A synthetic store that FOLDER already has is used again. Commands are timed with their start-up.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import polars as pl
import synthetic
from measuring import Usage, median_seconds, run_probestack, seconds_of, usage_of

import probestack

MODEL = "HuggingFaceTB/SmolLM2-135M"
MILLION = 1_000_000
NARROW = 2, 2, 8
"""The layers, heads and head size of the model whose store has a million rows."""
FILTERED_COUNT = "select count(*) from samples where split = 'test' and hallucinated"
COUNT_BY_TEXT = "select count(*) from samples where question like '%77%' and hallucinated"
"""Unlike the first count, this reads a column that only the shards have."""


def show(what: str, usage: Usage) -> None:
    workers = f", a worker {usage.worker_bytes / 1e9:.2f} GB" if usage.worker_bytes else ""
    print(f"{what}: {usage.seconds:.1f} s, {usage.driver_bytes / 1e9:.2f} GB{workers}", flush=True)


def store_of(folder: Path, n_rows: int, *shape: int) -> Path:
    name = "x".join(map(str, shape))
    if not (store := folder / f"{name}-{n_rows}").exists():
        synthetic.fill(store, synthetic.weightless_model(folder / name, *shape), n_rows)
    return store


def wide(folder: Path) -> None:
    """Train on Llama-7B's shape, with the paper's number of rows."""
    store, name = store_of(folder, 6800, 32, 32, 128), uuid4().hex
    usage = usage_of("train", store, "--name", name)
    probes = probestack.open_store(store).sql(f"from probes where run = '{name}'")
    linear = probes.filter(kind="linear")
    show(f"train, {linear['converged'].sum():,} of {len(linear):,} probes converged", usage)
    show("evaluate", usage_of("evaluate", store, "--name", name))


def long(folder: Path) -> None:
    store = store_of(folder, MILLION, *NARROW)
    synthetic.questions(MILLION).write_csv(questions := folder / "questions.csv")
    inputs = "--model", MODEL, "--data", questions, "--out", folder / "planned"
    narrow = "--components", "residual", "--positions", "last", "--layers", 15
    show("extract --dry-run", usage_of("extract", *inputs, *narrow, "--dry-run"))
    show("info", usage_of("info", store))
    show("query", usage_of("query", store, FILTERED_COUNT))
    layer = median_seconds(lambda: probestack.open_store(store).activations("mlp", "last", 1), 3)
    print(f"one layer of all rows, opening the store included: {layer:.1f} s")
    counts(folder)


def counts(folder: Path) -> None:
    """Time `info` and a filtered count on a million rows, beyond their time on 256 rows."""
    small, large = (store_of(folder, n_rows, *NARROW) for n_rows in (256, MILLION))
    require_plain_count(large, FILTERED_COUNT, pl.col("split") == "test")
    require_plain_count(large, COUNT_BY_TEXT, pl.col("question").str.contains("77"))
    commands = {
        "info": ["info"],
        "a count by split and label": ["query", FILTERED_COUNT],
        "a count by text and label": ["query", COUNT_BY_TEXT],
    }
    for what, (command, *rest) in commands.items():
        calls = [partial(run_probestack, command, store, *rest) for store in (small, large)]
        # The two take turns, so that a busy spell of the machine slows both.
        turns = [[seconds_of(call) for call in calls] for _ in range(3)]
        start_up, whole = map(statistics.median, zip(*turns, strict=True))
        print(f"{what}: start-up {start_up:.2f} s, and {whole - start_up:.2f} s beyond it")


def require_plain_count(store: Path, query: str, condition: pl.Expr) -> None:
    """Check that a query counts the hallucinated rows that meet a condition, with polars alone."""

    def scan(records: list[Path], name: str) -> pl.LazyFrame:
        folders = (json.loads(record.read_text())["folder"] for record in records)
        return pl.scan_parquet([store / folder / name for folder in folders])

    samples = scan(sorted(store.glob("commits/*.json")), "samples.parquet")
    labels = scan([max(store.glob("labels/match/*.json"))], "labels.parquet")
    rows = samples.join(labels, ["id", "draw", "answer_digest"])
    expected = rows.filter(condition, hallucinated=True).select(pl.len()).collect().item()
    if (found := probestack.open_store(store).sql(query).item()) != expected:
        raise SystemExit(f"{query!r} counts {found:,} rows, and polars alone {expected:,}.")


def growth(folder: Path) -> None:
    """Run a real model with one-token answers, so that there can be many rows."""
    for n_rows in 1024, 10_240:
        with TemporaryDirectory(dir=folder) as scratch:
            questions, store = Path(scratch, "questions.csv"), Path(scratch, "store")
            synthetic.questions(n_rows).write_csv(questions)
            inputs = "--model", MODEL, "--data", questions, "--out", store
            show(f"extract, {n_rows:,} rows", usage_of("extract", *inputs, "--max-new-tokens", 1))
    for n_rows in 6800, 68_000:
        store = store_of(folder, n_rows, 4, 9, 64)
        show(f"train, {n_rows:,} rows", usage_of("train", store, "--name", uuid4().hex))
        show(f"evaluate, {n_rows:,} rows", usage_of("evaluate", store))


def spans(folder: Path) -> None:
    """Train span detectors on two layers of SmolLM2-135M's width, and on 36 heads."""
    for n_tokens in MILLION, 10 * MILLION:
        if not (store := folder / f"spans-{n_tokens}").exists():
            model = synthetic.weightless_model(folder / "4x9x64", 4, 9, 64)
            synthetic.fill_with_spans(store, model, n_tokens)
        usage = usage_of("train", store, "--name", uuid4().hex, "--workers", 2)
        show(f"train, {n_tokens:,} tokens", usage)


def main() -> None:
    parts = {part.__name__: part for part in (wide, long, counts, growth, spans)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    parts[given.part](given.folder)


if __name__ == "__main__":
    main()
