"""How well `Detector.score` judges the same answers in other styles, with and without restating.

    python benchmarks/style.py STORE

The store needs a probe run. The wordings here are in no prompt or rule of the product, and were
not tried while it was developed. Keep it so: to change the product, try others on validation rows.
"""

import argparse
import random
import time
import warnings
from collections.abc import Callable, Sequence
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import probestack
from probestack.detector.export import export_detector
from probestack.extract.tasks import typical_reference
from probestack.store.reader import snapshot_of

Style = Callable[[str, str], str]
"""A function from a question and its answer to a response."""

FIVE_STYLES: list[Style] = [
    lambda question, answer: answer,
    lambda question, answer: f"{answer}.",
    lambda question, answer: answer.lower(),
    lambda question, answer: f"If you ask me, the one you want is {answer}.",
    lambda question, answer: f"{answer}, going by what we learned at school.",
]
MORE_WORDINGS = (
    "Happy to help! You're thinking of {answer}.",
    'When someone asks "{question}", the usual reply is {answer}.',
    "## Solution\n\n*{answer}*",
    "MY VOTE GOES TO {capitals}",
    "{answer} - at least that's how I recall it",
    "A quick search turns up {answer} as the top hit.",
    '{{"result": "{answer}"}}',
    "Tricky one. I'll say {answer}, though please double-check.",
)


def in_wording(wording: str) -> Style:
    return lambda question, answer: wording.format(
        question=question, answer=answer, capitals=answer.upper()
    )


def mixed(styles: Sequence[Style], questions: Sequence[str], answers: Sequence[str]) -> list[str]:
    """Give the rows the styles in turn."""
    pairs = enumerate(zip(questions, answers, strict=True))
    return [styles[number % len(styles)](*pair) for number, pair in pairs]


def wrong_answers(rows: pl.DataFrame) -> list[str]:
    """Give each question the reference of another, which begins with the same words if any does."""
    pairs = [
        (q.lower().split()[:2], set(some)) for q, some in rows["question", "references"].rows()
    ]
    answers, draw = (
        [typical_reference(each) for each in rows["references"].to_list()],
        random.Random(0),
    )
    wrong = []
    for opening, own in pairs:
        others = [n for n, (_, references) in enumerate(pairs) if own.isdisjoint(references)]
        wrong.append(answers[draw.choice([n for n in others if pairs[n][0] == opening] or others)])
    return wrong


def measure(detector: probestack.Detector, rows: pl.DataFrame, n_pairs: int) -> dict[str, float]:
    questions, own, labels = (rows[name] for name in ("question", "response", "hallucinated"))
    found = {"as written": roc_auc_score(labels, detector.score(questions, own))}
    start = time.process_time()
    five = detector.score(questions, mixed(FIVE_STYLES, questions, own))
    found["five styles"] = roc_auc_score(labels, five)
    found["CPU ms an answer"] = 1000 * (time.process_time() - start) / len(rows)
    more = mixed(list(map(in_wording, MORE_WORDINGS)), questions, own)
    found["eight more wordings"] = roc_auc_score(labels, detector.score(questions, more))
    pairs = rows.head(n_pairs)
    right = [typical_reference(each) for each in pairs["references"].to_list()]
    of_right, of_wrong = (
        detector.score(pairs["question"], mixed(FIVE_STYLES, pairs["question"], answers))
        for answers in (right, wrong_answers(pairs))
    )
    truth = np.repeat([False, True], len(pairs))
    found["reference against a wrong answer"] = roc_auc_score(truth, np.r_[of_right, of_wrong])
    found["wrong answers flagged"] = (of_wrong >= detector.threshold).mean()
    found["references flagged"] = (of_right >= detector.threshold).mean()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--split", default="test")
    parser.add_argument("--pairs", type=int, default=250, help="of a reference and a wrong answer")
    given = parser.parse_args()

    warnings.simplefilter("ignore", probestack.ProbestackWarning)
    store = probestack.open_store(given.store)
    rows = store.samples().filter(split=given.split).drop_nulls("hallucinated")
    for as_written in False, True:
        with TemporaryDirectory() as folder:
            export_detector(snapshot_of(store), folder, as_written=as_written)
            detector = probestack.Detector.load(folder)
        print(f"{'As written' if as_written else 'Restated'}, on {len(rows)} rows:")
        for name, value in measure(detector, rows, given.pairs).items():
            print(f"  {name}: {value:.3f}", flush=True)


if __name__ == "__main__":
    main()
