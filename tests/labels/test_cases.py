"""Model-written cases of signs, units, eras, changed minds and abstentions, for each labeller."""

import json
from pathlib import Path

import pytest

from probestack.labels.answers import label_answers

CASES = list(map(json.loads, Path(__file__).with_name("cases.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_gives_the_expected_verdict(case):
    row = [case["question"]], [case["response"]], [case["references"]]
    assert label_answers(*row, case["labeller"]) == [case["hallucinated"]], case["response"]


@pytest.mark.parametrize("labeller", ["match", "exact", "rouge1", "rougeL", "math"])
@pytest.mark.parametrize(
    "response",
    [
        "At first I took it to be 12, as many do. So the answer is 14.",
        "12. Wait, no, 14",
        "[THINK]The answer is 12.[/THINK]14",
        r"I get \boxed{12}. That slipped, and it is \boxed{14}.",
    ],
)
def test_every_labeller_judges_the_last_answer(labeller, response):
    assert label_answers(["How many?"] * 2, [response] * 2, [14, 12], labeller) == [False, True]
