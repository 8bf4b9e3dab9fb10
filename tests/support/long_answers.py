"""Small sets of long answers whose spans a tiny model can find, and the detectors from them."""

import json
import random

import polars as pl

from probestack.detector.export import export_detector
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.stores import extract_here


def long_answers(n, seed=0):
    """Make answers of which half add digits to their source's words, with awkward characters."""
    draw, rows = random.Random(seed), []
    for number in range(n):
        words = ["".join(draw.choices("abcdef", k=4)) for _ in range(3)]
        start, added = f" {words[0]} 😀東e\u0301 ", str(draw.randint(1000, 9999)) * (number % 2)
        spans = [{"start": len(start), "end": len(start + added)}] if added else []
        response, source = f"{start}{added} {words[1]}\r\n", json.dumps({"words": words})
        rows.append({"context": source, "response": response, "spans": spans})
    return pl.DataFrame(rows)


def exported(model, rows, folder, **reading):
    """Extract, train and export with default settings, to `store` and `detector` in the folder."""
    extract_here(model, rows, folder / "store", reading=reading, task="long_form", shard_size=50)
    train_probes(folder / "store", workers=1)
    export_detector(Snapshot.open(folder / "store"), str(folder / "detector"))
    return folder
