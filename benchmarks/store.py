"""Reading a 5 GB store: the commands with their start-up, one head, and layers against zarr-python.

    python benchmarks/store.py FOLDER

The first call fills FOLDER with 6,800 rows of random values in SmolLM2-360M's shape, labels them
and trains every probe. Timings are medians, with the files in the page cache.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl
import zarr

import probestack
from probestack.config.experiment import Cell, DatasetConfig
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.extract.plan import plan_extraction
from probestack.store.shards import write_shard

MODEL = "HuggingFaceTB/SmolLM2-360M"
N_ROWS = 6800
QUERIES = (
    "select split, avg(hallucinated::int) from samples group by split",
    "from probes order by validation_auroc desc limit 5",
    "select id, score from predictions where component = 'mlp' and position = 'last' and layer = 9",
)


def fill(folder: Path) -> None:
    """Through the product's planner and writer; only the model's settings are fetched."""
    random = np.random.default_rng(0)
    questions = pl.DataFrame(
        {"question": [f"Question {n}?" for n in range(N_ROWS)], "answer": "a1"}
    )
    data, settings = DatasetConfig(path=questions), ExtractConfig(shots=0)
    plan = plan_extraction(Cell(ModelConfig(name=MODEL), data, settings, str(folder)))
    capture, shapes = plan.manifest.recipe.capture, plan.manifest.model.shapes
    for number, rows in plan.claim().items():
        n = len(rows)
        samples = rows.with_columns(
            draw=0,
            prompt_ids=pl.Series(random.integers(49_152, size=(n, 150))),
            response=pl.Series(random.choice(["a1", "b2"], n)),
            response_ids=pl.Series(random.integers(49_152, size=(n, 4))),
            token_logprobs=pl.Series(-random.random((n, 4)).astype(np.float32)).arr.to_list(),
            token_entropies=pl.Series(random.random((n, 4))),
            finish_reason=pl.lit("stop"),
        )
        activations = {
            (name, position): random.standard_normal((n, len(capture.layers), *shapes[name]), "f4")
            for name in capture.components
            for position in capture.positions
        }
        write_shard(plan.files, number, samples, activations)
    probestack.label_store(folder, "match")
    probestack.train.train_probes(folder)


def median_seconds(call: Callable[[], object], repeats: int = 7) -> float:
    call()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def command_seconds(*arguments: object) -> float:
    command = [sys.executable, "-m", "probestack", *map(str, arguments)]
    return median_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not folder.exists():
        fill(folder)
    size = sum(path.stat().st_size for path in folder.glob("shards/**/*"))
    print(f"{size / 1e9:.1f} GB in shards\ninfo: {command_seconds('info', folder):.2f} s")
    for query in QUERIES:
        print(f"query: {command_seconds('query', folder, query):.2f} s  ({query})")
    head = median_seconds(
        lambda: probestack.open_store(folder).activations("attention", "last", 12, 3)
    )
    print(f"one head of all rows, opening the store included: {head:.3f} s")

    store = probestack.open_store(folder)
    shards = [json.loads(path.read_text())["folder"] for path in sorted(folder.glob("commits/*"))]
    arrays = [
        zarr.open_array(folder / shard / "activations.zarr/residual/last") for shard in shards
    ]
    readers = {
        "probestack": lambda layer: store.activations("residual", "last", layer),
        "zarr-python": lambda layer: np.concatenate([a[:, layer] for a in arrays], dtype="f4"),
    }
    np.testing.assert_array_equal(*(read(5) for read in readers.values()))
    ours, theirs = (
        median_seconds(lambda read=read: [read(layer).shape for layer in range(32)]) / 32
        for read in readers.values()
    )
    print(
        f"one layer of all rows, as float32: {1000 * ours:.1f} ms; zarr-python, its arrays already "
        f"open: {1000 * theirs:.1f} ms; probestack is {theirs / ours:.1f}x"
    )


if __name__ == "__main__":
    main()
