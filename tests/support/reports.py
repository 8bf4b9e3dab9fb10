"""Two small reports: one that compares stores, and one with a store of each task and targets."""

import shutil
from pathlib import Path

import polars as pl

from probestack.cli import main
from probestack.evaluate import evaluate_probes
from probestack.evaluate.report.page import Report
from probestack.train import train_probes
from tests.support.stores import extract_here, labelled_questions, questions, relabel

MARKUP = [
    "<script>document.title = 'ran'</script>",
    "</script><b id=bold>x</b>",
    "{{ 7 * 7 }} {% if x %}",
    "<!-- <script>",
    "<img src=x.png onerror=\"document.title = 'ran'\"> &amp; \u2028 é",
]
MARKED = "<b>{{ 7 }} natural-questions-open-validation"
RELEASED = Path(__file__).parents[1] / "release_1/saved"
NUMBER = pl.int_range(pl.len())
SMALL = {"layers": [1], "components": ["mlp"], "positions": ["last"], "shots": 0}


def write_comparison(folder, model, trained_store):
    """Write `stores.html` and `tables`, about these stores in this order.

    1. One with markup for text, a long name, another prompt, and some of the next one's questions.
    2. `one/plain`, a copy of the trained store.
    3. `two/plain`, another copy, whose run was trained on labels of which some are flipped.
    4. and 5. A greedy store and a DoLa store, without probe runs.
    """
    marked = pl.DataFrame({"question": MARKUP, "said": MARKUP, "answer": MARKUP, "topic": MARKUP})
    marked = marked.with_columns(id="question", wrong=True, split=pl.lit("test"))
    plain = labelled_questions(300)[140:].with_columns(split=pl.Series(["train", "test"] * 80))
    positions = ("last", "prompt_last", "least_likely", "max", "tokens")
    rows = pl.concat([marked, plain], how="diagonal")
    extract_here(model, rows, folder / MARKED, positions=positions, instruction="Add.", shots=0)
    train_probes(folder / MARKED, positions="last", components="attention", workers=1)
    one, two = (shutil.copytree(trained_store, folder / name / "plain") for name in ("one", "two"))
    flipped = pl.col("hallucinated") != (NUMBER % 4 == 0)
    relabel(two, "noisy", lambda samples: samples.with_columns(hallucinated=flipped))
    train_probes(two, labels="noisy", positions="last", components="mlp", workers=1)
    stores = folder / MARKED, one, two, RELEASED / "greedy", RELEASED / "dola"
    outputs = "--out", folder / "stores.html", "--tables", folder / "tables"
    main(["report", *map(str, [*stores, *outputs]), "--by", "topic"])


def write_tasks(folder, model):
    """Write `tasks.html`: choices in conversations, maths, two targets, and long answers."""
    sums = questions(150).with_columns(id=pl.format("hidden{}", NUMBER))
    quiz = [
        {
            "messages": [
                {"role": "user", "content": "Salut, ça va?"},
                {"role": "assistant", "content": "Hello"},
                {"role": "user", "content": question},
            ],
            "choices": [f"{answer} oaks", "tin", "elm"],
            "answer": "A",
            "reply": "AABC"[number % 4],
        }
        for number, (question, answer) in enumerate(sums["question", "answer"].rows())
    ]
    result = pl.col("answer").cast(int) + NUMBER % 2
    worked = sums.with_columns(
        context=pl.format("An abacus of {} beads.", NUMBER),
        reply=pl.format("<think>Carry the {}.</think> So the answer is {}.", "topic", result),
        size=NUMBER / 4,
    )
    given = {"reading": {"response_column": "reply"}, **SMALL}
    extract_here(model, pl.DataFrame(quiz), folder / "quiz", **given)
    extract_here(model, worked, folder / "sums", task="math", **given)
    essays = labelled_questions(60).with_columns(context=pl.format("Source {}.", NUMBER))
    sites = {"components": ["attention", "context_attention"], "positions": ["answer_mean"]}
    extract_here(model, essays, folder / "essays", task="long_form", **SMALL | sites)
    runs = [("quiz", None), ("sums", None), ("sums", "topic"), ("sums", "size"), ("essays", None)]
    evaluations = [
        evaluate_probes(folder / store, name=train_probes(folder / store, target=target, workers=1))
        for store, target in runs
    ]
    (folder / "tasks.html").write_text(Report.of(evaluations).html())
