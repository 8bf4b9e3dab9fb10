import time

import pytest

from probestack.errors import DataError
from probestack.labels.answers import label_answers
from probestack.labels.yes_no import VERDICT_PHRASE, read_yes_or_no


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (f"Cats have no wings. {VERDICT_PHRASE} yes.", True),
        ("so the answer is: **No**", False),
        ('So, the answer is "YES".', True),
        ("**So the answer is**\nno", False),
        (r"The final answer is $\boxed{\text{yes}}$", True),
        ("Thus the answer is false.", False),
        ("So the answer is no.\nQ: Next? So the answer is yes.", False),
        ("One may think the answer is yes. So the answer is no.", False),
        ("Yes, they swim. So the answer is no.", False),
        ("So the answer is unclear. So the answer is yes.", True),
        ("So the answer is yes. So the answer is unclear.", None),
        ("Yes. Wait, no, they wade.", False),
        ("No. Actually, yes.", True),
        ("Yes. Wait, no.", False),
        ("They wade, so no.", False),
        ("They wade. Thus, yes, they can.", True),
        ("They wade.\nNo.", False),
        ("Yes. So no bird is better.", True),
        ("The answer is most likely no.", False),
        ("The answer is a clear yes.", True),
        ("Therefore, the statement is false.", False),
        ("Yes. The answer is that they swim.", True),
        ("Is the answer yes or no? So the answer is yes or no", None),
        ("So the answer is not known.", None),
        ("So the answer is", None),
        ("yes", True),
        (" **No**, they cannot.", False),
        ("Yes they can", True),
        ("No they cannot", False),
        ("No\nCats cannot fly", False),
        ("Answer: yes", True),
        ("No one has tried it, and", None),
        ("No-fly zones are", None),
        ("Nobody can.", None),
        ("Yesterday it was.", None),
        ("True Grit is a western, and", None),
        ("Cats have no wings, yes", None),
        ("", None),
    ],
)
def test_reads_the_verdict(response, said):
    assert read_yes_or_no(response) is said


def test_compares_the_verdict_with_the_reference():
    responses = ["yes", "yes", "no", "I'm not sure. So the answer is no", "Cats swim and"]
    references = ["Yes", "false", False, "no", "no"]
    labels = label_answers(["Can they?"] * 5, responses, references, "yes_no")
    assert labels == [False, True, False, False, None]


def test_other_references_are_refused():
    with pytest.raises(DataError, match="'Paris'; use the match labeller"):
        label_answers(["Where?"], ["yes"], ["Paris"], "yes_no")


@pytest.mark.parametrize("piece", ["_", " ", "a", "so ", "the answer "])
def test_degenerate_output_takes_linear_time(piece):
    started = time.process_time()
    assert read_yes_or_no(piece * 30_000 + " x y") is None
    assert time.process_time() - started < 1
