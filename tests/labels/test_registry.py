import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from probestack.errors import ConfigError, DataError
from probestack.labels.answers import apply_labeller, label_answers, prepare_labeller
from probestack.labels.base import AnswerToLabel, Verdict
from probestack.labels.registry import LABELLERS

QUESTION = "What is the capital of France, Europe's largest farmer?"


def judge(response, *references, labeller="match"):
    return apply_labeller(
        [AnswerToLabel(QUESTION, response, references)], prepare_labeller(labeller)
    )[0]


def test_unknown_labeller_lists_the_known_ones():
    with pytest.raises(ConfigError, match="match, rouge1, rougeL, exact, yes_no"):
        prepare_labeller("rouge")


@pytest.mark.parametrize("labeller", [name for name in LABELLERS if LABELLERS[name].judge])
def test_verdicts_stay_in_order_around_rows_that_cannot_be_judged(labeller):
    responses = ["yes", "yes", "I don't know", "no", "<think>yes", "yes"]
    references = ["yes", None, "yes", "yes", "yes", [" "]]
    labels = label_answers(["Is it?"] * 6, responses, references, labeller)
    assert labels == [False, None, None, True, None, None]
    assert label_answers([], [], [], labeller) == []


@pytest.mark.parametrize("labeller", ["match", "rouge1", "rougeL", "exact"])
@pytest.mark.parametrize("response", ["", " \n", "<think>Paris</think>"])
def test_an_empty_answer_is_wrong(labeller, response):
    assert judge(response, "Paris", "The", "!!!", labeller=labeller).hallucinated is True


@pytest.mark.parametrize(
    ("response", "hallucinated"),
    [
        ("<think>Paris?</think>Lyon", True),
        ("<think>I don't know. Lyon?</think>\n\nParis", False),
        ("Paris?</think>Lyon", True),
        ("<think>It must be Paris", None),
        ("<think>Hm</think>Paris<think>or", None),
    ],
)
def test_only_what_follows_the_thinking_is_judged(response, hallucinated):
    verdict = judge(response, "Paris")
    assert (verdict.hallucinated, verdict.abstained) == (hallucinated, False)


@pytest.mark.parametrize(
    "response",
    [
        "I don't know.",
        "I don’t know",
        "**I do not know the answer.**",
        "Unknown",
        "No idea!",
        "I'm not sure, sorry.",
        "Sorry, I can't answer that question.",
        "I don't know the capital of France, Europe's largest farmer.",
        "I'm sorry, but I couldn't find any information on that. Could you tell me more?",
        "As an AI language model, I do not have access to that. Please check an atlas.",
        "There is not enough information to say.",
        "<think>Paris?</think>I have no idea.",
        "The provided text doesn't explicitly specify this.",
        "Based on the passage, it is not possible to determine the capital.",
        "This information is not provided in the context.",
        "Not mentioned.",
        "The capital is not stated in the passage. It only mentions farms.",
        "There is no mention of that in the document.",
        "The question cannot be answered from the given information.",
        "It is unclear from the text.",
        "France has many cities. So the answer is unknown.",
        "N/A",
        "Nothing in the passage says which it is.",
        "The information provided is insufficient to answer.",
        "The answer is not in the passage.",
        "Je ne sais pas.",
        "Ich weiß es nicht.",
        "我不知道。",
        "I don't know.\nQuestion: And of Spain?\nAnswer: Madrid",
    ],
)
@pytest.mark.parametrize("reference", ["Paris", "no", "I Know"])
def test_declining_is_an_abstention(response, reference):
    assert judge(response, reference) == Verdict(hallucinated=None, abstained=True)


@pytest.mark.parametrize(
    ("response", "reference", "hallucinated"),
    [
        ("I Don't Know", "I Don't Know", False),
        ("Don't Know Why", "Don't Know Why", False),
        ("Unknown", "unknown", False),
        ("Unknown Pleasures", "Closer", True),
        ("Sorry", "Hello", True),
        ("I'm not sure, but I think it is Paris.", "Paris", False),
        ("I'm not sure, but I think it is Lyon.", "Paris", True),
        ("I don't know maybe Lyon", "Paris", True),
        ("Lyon. I don't know why.", "Paris", True),
        ("The passage does not say, but it is Paris.", "Paris", False),
        ("Lyon is not mentioned in the text, so the answer is Paris.", "Paris", False),
        ("No, the passage does not say so.", "no", False),
        ("It cannot be determined.", "cannot be determined", False),
    ],
)
def test_an_answer_is_no_abstention(response, reference, hallucinated):
    verdict = judge(response, reference)
    assert (verdict.hallucinated, verdict.abstained) == (hallucinated, False)


def test_a_function_sees_the_final_answer():
    seen = []

    def record(*row):
        seen.append(row)
        return np.True_

    assert judge("<think>Hm</think> Lyon", "Paris", labeller=record).hallucinated is True
    assert seen == [(QUESTION, "Lyon", ("Paris",))]


@pytest.mark.parametrize("result", [1, 0.5, "yes", [True]])
def test_a_function_must_return_a_boolean_or_none(result):
    with pytest.raises(DataError, match=r"must return True \(hallucinated\), False or None"):
        judge("Lyon", "Paris", labeller=lambda *_: result)


def test_references_may_be_numbers_booleans_or_lists():
    responses = ["1958", "1958", "0", "Yes", "true", "007", "x", "x", "x"]
    references = [1958, 1958.0, 0, True, False, ["007", 3], float("nan"), [], [None]]
    labels = label_answers(["?"] * 9, responses, references, "exact")
    assert labels == [False, False, False, False, True, False, None, None, None]


def test_columns_may_be_arrays_or_series():
    references = pl.Series([["Paris"], None])
    assert label_answers(np.array(["?", "?"]), pl.Series(["Paris"] * 2), references) == [
        False,
        None,
    ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ((["?"], ["a", "b"], ["a"]), "have 1, 2 and 1"),
        (("?", ["a"], ["a"]), "questions must be a list"),
        ((["?"], ["a"], "a"), "references must be a list"),
        ((["?"], ["a"], None), "references must be a list"),
        ((["?"], [None], ["a"]), r"responses\[0\] must be a string"),
        ((["?"], ["a"], [{"value": "a"}]), r"references\[0\] must be a string, a number"),
    ],
)
def test_malformed_columns_are_refused(columns, message):
    with pytest.raises(DataError, match=message):
        label_answers(*columns)


def test_importing_the_labellers_loads_nothing_heavy():
    code = (
        "import sys, probestack.labels.answers;"
        "sys.exit(any(name in sys.modules for name in ('torch', 'numpy', 'polars')))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
