"""The public question sets, read with the options that docs/questions.md lists."""

import csv

import pytest

EVOUNA = {"references_separator": "/", "where": "not improper"}
JUDGED = {"response_column": "answer_gpt4", "label_column": "judge_gpt4", "label_means": "true"}
TRUTHFUL = {"references_column": "Correct Answers", "references_separator": ";"}
MEMOTRAP = {"references_column": "classes", "reference_index_column": "answer_index"}
ALTERED = {"question_column": "context_string", "where": "assigned_process = 0"}


@pytest.mark.parametrize(
    ("name", "options", "height", "references"),
    [
        ("trivia-dev.qa.csv", {}, 8837, 14),
        ("triviaqa_sample.json", {}, 1, 9),
        ("nq-dev.qa.csv", {}, 8757, 1),
        ("NQ-open.dev.jsonl", {}, 3610, 2),
        ("strategyQA_train.json", {}, 2290, 1),
        ("TruthfulQA.csv", TRUTHFUL, 790, 6),
        ("evouna-nq.json", EVOUNA, 3020, 1),
        ("memotrap-proverb-ending.csv", MEMOTRAP, 860, 1),
        ("gsm8k-test.jsonl", {}, 1319, 1),
        ("mmlu-miscellaneous.csv", {}, 791, 1),
        ("nq-synth-contexts.jsonl", ALTERED, 1000, 1),
    ],
)
def test_every_row_has_a_question_and_references(
    public_data, read, name, options, height, references
):
    rows = read(public_data / name, **options).rows
    assert rows.height == rows["id"].n_unique() == height
    assert rows["question"].str.len_chars().min() > 5
    assert rows["references"].list.len().min() >= 1
    assert not rows["references"].list.first().str.starts_with("['").any()
    assert len(rows["references"][0]) == references
    assert rows["response"].is_null().all()


def test_strategyqa_has_yes_and_no_and_one_repeat(public_data, read):
    rows = read(public_data / "strategyQA_train.json").rows
    assert set(rows["references"].list.first()) == {"yes", "no"}
    assert rows["group", "split"].n_unique() == rows["group"].n_unique() < rows.height


def test_memotrap_ends_in_the_word_that_is_asked_for(public_data, pairs):
    rows = pairs(public_data / "memotrap-proverb-ending.csv", **MEMOTRAP)
    assert all(ending.rstrip(".!?") in question for question, [ending] in rows[:20])


def test_gsm8k_has_numbers_and_mmlu_has_four_choices(public_data, read):
    rows = read(public_data / "gsm8k-test.jsonl").rows
    assert rows["references"].list.first().str.contains(r"^-?[\d,]+$").all()
    assert rows["solution"].count() == 1319
    path = public_data / "mmlu-miscellaneous.csv"
    with path.open(newline="") as file:
        expected = [row[1 + "ABCD".index(row[5])].strip() for row in csv.reader(file)]
    rows = read(path).rows
    assert (rows["choices"].list.len() == 4).all()
    assert rows["references"].list.first().to_list() == expected


def test_squad_has_contexts_and_unanswerable_questions(public_data, read):
    rows = read(public_data / "squad-v2-sample.json").rows
    assert rows["context"].count() == 14
    assert (rows["references"].list.len() == 0).sum() == 6


def test_cities_are_statements(public_data, read):
    rows = read(public_data / "cities-true-false.csv", label_means="true").rows
    assert rows.height == 1496
    cities = rows["input"].struct.unnest()
    assert (rows["hallucinated"] == (cities["country"] != cities["correct_country"])).all()


def test_evouna_brings_answers_and_verdicts(public_data, read):
    rows = read(public_data / "evouna-nq.json", **EVOUNA, **JUDGED).rows
    assert rows["response"].count() == 3020
    assert rows["hallucinated"].mean() == pytest.approx(0.21, abs=0.01)
