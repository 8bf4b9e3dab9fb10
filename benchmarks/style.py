"""How well `Detector.score` judges the same answers in other styles, with and without restating.

    python benchmarks/style.py STORE

The store needs a probe run. The wordings here are in no prompt or rule of the product, and only
`PASSING_MENTIONS` were tried while it was developed. To change it, try others on validation rows.
"""

import argparse
import random
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import probestack
from probestack.detector.export import export_detector
from probestack.extract.few_shot import typical_reference
from probestack.store.reader import snapshot_of

Figures = Iterator[tuple[str, float]]
Style = Callable[[str, str], str]
"""A function from a question and its answer to a response."""

FIVE_STYLES: list[Style] = [
    lambda question, answer: answer,
    lambda question, answer: f"{answer}.",
    lambda question, answer: answer.lower(),
    lambda question, answer: f"My notes have it down as {answer}.",
    lambda question, answer: f"{answer}, unless the quiz book misleads me.",
]
MORE_WORDINGS = (
    "Glad you asked! What you need is {answer}.",
    'For "{question}", people normally write {answer}.',
    "### Verdict\n\n_{answer}_",
    "LOCK IN {capitals} PLEASE",
    "{answer} - my grandmother swore by it",
    "The archive returns {answer} for that query.",
    '{{"output": "{answer}"}}',
    "Ooh, tough. Leaning towards {answer}, but don't quote me.",
)
PASSING_MENTIONS = (
    "{wrong}, and certainly not {own}.",
    "Forget {own}: it has to be {wrong}.",
    "It is {wrong}, although {own} is a popular guess.",
    "Could be {own} or {wrong}.",
)
"""Responses that name the model's own right answer, and do not give it."""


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


def own_answers(detector: probestack.Detector, rows: pl.DataFrame) -> Figures:
    """Measure the AUROC of the model's own answers, in its own style and in others."""
    questions, own, labels = (rows[name] for name in ("question", "response", "hallucinated"))
    yield "own style", roc_auc_score(labels, detector.score(questions, own))
    start = time.process_time()
    five = detector.score(questions, mixed(FIVE_STYLES, questions, own))
    yield "five styles", roc_auc_score(labels, five)
    yield "five styles, CPU seconds", time.process_time() - start
    more = mixed(list(map(in_wording, MORE_WORDINGS)), questions, own)
    yield "eight more wordings", roc_auc_score(labels, detector.score(questions, more))


def other_answers(detector: probestack.Detector, rows: pl.DataFrame) -> Figures:
    """Measure how right and wrong answers that are not from the model fare, in five styles."""
    questions, missed = rows["question"], rows["hallucinated"].to_numpy()
    right, wrong = list(map(typical_reference, rows["references"].to_list())), wrong_answers(rows)
    of_right, of_wrong = (
        detector.score(questions, mixed(FIVE_STYLES, questions, some)) for some in (right, wrong)
    )
    known = rows.with_columns(wrong=pl.Series(wrong)).filter(~missed)
    mentions = [
        wording.format(own=own, wrong=other)
        for wording, (own, other) in zip(cycle(PASSING_MENTIONS), known["response", "wrong"].rows())
    ]
    flagged = {
        "wrong answers": of_wrong,
        "wrong answers that name the model's right one": detector.score(
            known["question"], mentions
        ),
        "references where the model is right": of_right[~missed],
        "references where the model is wrong": of_right[missed],
    }
    truth = np.repeat([False, True], len(rows))
    yield "references against wrong answers", roc_auc_score(truth, np.r_[of_right, of_wrong])
    for name, scores in flagged.items():
        yield f"flagged of {len(scores)} {name}", (scores >= detector.threshold).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--split", default="test")
    parser.add_argument("--pairs", type=int, default=120, help="of a reference and a wrong answer")
    given = parser.parse_args()

    warnings.simplefilter("ignore", probestack.ProbestackWarning)
    store = probestack.open_store(given.store)
    rows = store.samples().filter(split=given.split).drop_nulls("hallucinated")
    for as_written in False, True:
        with TemporaryDirectory() as folder:
            export_detector(snapshot_of(store), folder, as_written=as_written)
            detector = probestack.Detector.load(folder)
        print(f"{'As written' if as_written else 'Restated'}, on {len(rows)} rows:")
        for measure, some in (own_answers, rows), (other_answers, rows.head(given.pairs)):
            for name, value in measure(detector, some):
                print(f"  {name}: {value:.3f}", flush=True)


if __name__ == "__main__":
    main()
