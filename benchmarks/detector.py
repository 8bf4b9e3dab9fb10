"""What a live detector adds to the same decoding without one, and how well it keeps to its store.

    python benchmarks/detector.py STORE

The store needs a probe run. The sides take turns, on the store's test questions.
"""

import argparse
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import probestack
from probestack.detector.export import export_detector
from probestack.detector.inputs import as_rows
from probestack.engine.capture import NOTHING
from probestack.engine.requests import Request
from probestack.engine.runner import ModelRunner
from probestack.store.reader import current_run, snapshot_of

Ask = Callable[[pl.Series], object]


def without_detector(detector: probestack.Detector) -> Ask:
    """The same model, prompt and cached prefix. Nothing is captured or scored."""
    live = detector._live[False].model.runner
    bare = ModelRunner(live.prompts, live.engine.capturing(NOTHING), live.decoder)
    bare.engine.longest_prefix = live.prompts.n_fixed_tokens
    return lambda asked: bare.generate(
        [Request(*row) for row in bare.prompts.tokenize(as_rows(asked, None, None, True))]
    )


def seconds_of(sides: list[Ask], calls: list[pl.Series]) -> np.ndarray:
    seconds = np.zeros(len(sides))
    for number, questions in enumerate([calls[0][:2], *calls]):
        for side in np.roll(range(len(sides)), number):
            start = time.perf_counter()
            sides[side](questions)
            # The first call reads the prefix.
            seconds[side] += (time.perf_counter() - start) * bool(number)
    return seconds


def print_agreement(detector: probestack.Detector, rows: pl.DataFrame) -> None:
    asked = detector.ask(rows["question"])
    same = asked["response"] == rows["response"]
    print(f"{same.sum()} of {len(rows)} answers are the stored ones.")
    found = {"ask": asked["probability"], "score": detector.score(*rows["question", "response"])}
    for name, probabilities in found.items():
        gaps = np.abs(np.asarray(probabilities) - rows["score"].to_numpy())
        print(f"{name}: {(gaps < 1e-3).sum()} within 0.001 of the store, at worst {gaps.max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--dtype", help="by default the store's")
    parser.add_argument("--calls", type=int, default=64, help="of one question")
    parser.add_argument("--batches", type=int, default=16, help="calls of 64 questions")
    given = parser.parse_args()

    store = probestack.open_store(given.store)
    with TemporaryDirectory() as folder:
        print(export_detector(snapshot_of(store), folder).rule.description)
        detector = probestack.Detector.load(folder, dtype=given.dtype)
    run = current_run(snapshot_of(store), None).name
    scores = store.sql(f"select id, score from predictions where run = '{run}' and kind = 'fused'")
    rows = store.samples("split = 'test'").join(scores, "id", maintain_order="left")

    for size, n_calls in (1, given.calls), (64, given.batches):
        calls = [rows["question"].sample(size, seed=seed) for seed in range(n_calls)]
        bare, live = seconds_of([without_detector(detector), detector.ask], calls) / len(calls)
        print(f"{size} a call: {bare:.3f} s without, {live:.3f} s with: {live / bare - 1:+.1%}")
    if given.dtype is None:
        print_agreement(detector, rows)


if __name__ == "__main__":
    main()
