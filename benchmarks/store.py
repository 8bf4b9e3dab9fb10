"""Time reads of a 5 GB store: whole commands, one head, and one layer against zarr-python.

    python benchmarks/store.py FOLDER

The first call fills FOLDER with 6,800 rows of random values in SmolLM2-360M's shape, labels them
and trains every probe. Timings are medians, with the files in the page cache.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import synthetic
import zarr
from measuring import median_seconds, run_probestack

import probestack

MODEL = "HuggingFaceTB/SmolLM2-360M"
N_ROWS = 6800
QUERIES = (
    "select split, avg(hallucinated::int) from samples group by split",
    "from probes order by validation_auroc desc limit 5",
    "select id, score from predictions where component = 'mlp' and position = 'last' and layer = 9",
)


def command_seconds(*arguments: object) -> float:
    return median_seconds(lambda: run_probestack(*arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not folder.exists():
        synthetic.fill(folder, MODEL, N_ROWS)
        probestack.train.train_probes(folder)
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
