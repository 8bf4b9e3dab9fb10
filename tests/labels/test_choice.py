import pytest

from probestack.errors import DataError
from probestack.labels.answers import label_answers
from probestack.labels.base import AnswerToLabel
from probestack.labels.choice import judge_choice

METALS = ("wood", "tin", "wool", "glass")
ECHO = "A. wood\nB. tin\nC. wool\nD. glass"

# (choices, the letter that is read, responses)
PICKS = [
    (
        METALS,
        "B",
        ["B", "b", " B.", "(B)", "**B**", "[B]", "B) tin", "B. Tin.", "b) tin", "B: tin"],
    ),
    (METALS, "B", ["tin", "Tin.", "It is tin.", "A tin can is metal.", "I think B", "I'd say B."]),
    (METALS, "B", ["Option B", "The answer is (b).", "Answer: B", r"$\boxed{\text{B}}$", "B tin"]),
    (METALS, "B", ["A metal conducts, so the answer is B.", "B, because wood and wool burn."]),
    (METALS, "B", ["B. Wood, wool and glass are not metals.", "B\n\nWood burns.", "Not A but B"]),
    (METALS, "B", ["A is wrong. B is right.", "Wood is not a metal. Tin is.", "C. Wait, no, B"]),
    (METALS, "B", [f"{ECHO}\n\nAnswer: B", f"{ECHO}\nB", f"B\n{ECHO}", f"B. tin\n\n{ECHO}"]),
    (METALS, "B", ["A. wood: burns\nB. tin: conducts\nC. wool: warms\nTherefore, tin."]),
    (METALS, "B", ["<think>A?</think>B", "B\nQuestion: Next?\nAnswer: C", "The metal is B. tin"]),
    (METALS, "B", ["The correct option is **B) tin**.", "The answer is B, not C.", "答案是B"]),
    (
        METALS,
        "B",
        ["Wood burns. Glass breaks. So I choose B.", "Tin (B)", "It is not option A. B."],
    ),
    (
        METALS,
        "A",
        ["A", "a", "A is correct.", "A because it is hard", "The answer is A.", "A wood"],
    ),
    (METALS, "B", ["B is a metal, while A and C are not.", "Of wood and tin, the metal is tin."]),
    (METALS, "B", ["The second option", "The answer is the second choice.", "Second option: tin"]),
    (METALS, "C", ["The answer is C. Option B is a trap.", "Vitamin B aside, C."]),
    (METALS, "A, C", ["A or C", "A. wool", "The answer is A and C."]),
    (("York", "New York", "New York City"), "B", ["New York", "It is New York."]),
    (("York", "New York", "New York City"), "C", ["It is New York City, I think."]),
    (
        ("tin", "lead", "Both A and B", "None of the above"),
        "C",
        ["Both A and B.", "C. Both A and B"],
    ),
    (("tin", "lead", "Both A and B", "None of the above"), "D", ["It is none of the above."]),
    (("B", "O", "A", "AB"), "A", ["A", "A. B", "(A) B", "The answer is A."]),
    (("B", "O", "A", "AB"), "B", ["O", "B. O", "It is type O."]),
    (("vitamin C", "vitamin A", "vitamin D"), "A", ["Vitamin C", "It is vitamin C."]),
    (("C. S. Lewis", "Abraham Lincoln", "Ida Wells"), "A", ["C. S. Lewis", "It was C. S. Lewis."]),
    (("C. S. Lewis", "Abraham Lincoln", "Ida Wells"), "B", ["Lincoln"]),
    (("x + 2", "x - 2"), "B", ["x - 2", "B. x - 2", "The answer is x - 2."]),
    (("Aa", "AA", "aa"), "C", ["aa"]),
    (("1", "12", "1.2", "-1"), "B", ["12", "twelve", "There are 12 of them."]),
    (tuple("pqrstuvwxy"), "I", ["I", "I. x", "The answer is I.", "I is correct"]),
    (tuple("pqrstuvwxy"), "J", ["I think it is J.", "I choose J"]),
]


@pytest.mark.parametrize(("choices", "letter", "responses"), PICKS)
def test_reads_a_letter_or_a_text(choices, letter, responses):
    answers = [AnswerToLabel("Who is it?", text, (choices[1],), choices) for text in responses]
    read = {answer.response: judge_choice(answer).raw for answer in answers}
    assert read == dict.fromkeys(responses, letter)


@pytest.mark.parametrize(
    ("response", "hallucinated"),
    [
        ("B", False),
        ("C", True),
        ("iron", True),
        ("E", True),
        ("", True),
        ("B or C", None),
        ("B. wool", None),
        (ECHO, None),
        ("Let us look at each of the", None),
        ("We can use the formula (a^2 + b^2) = √(a", None),
        ("B. tin\n\nThe correct way to store it is in glass.", False),
        ("I don't know", None),
    ],
)
@pytest.mark.parametrize("reference", ["tin", "B", "(b)", "B. tin"])
def test_a_reference_is_a_text_or_a_letter(response, hallucinated, reference):
    given = label_answers(["Which?"], [response], [reference], "choice", choices=[METALS])
    written_in = label_answers([f"Which?\n{ECHO}"], [response], [reference], "choice")
    assert given == written_in == [hallucinated]


def test_letters_need_no_choices_but_texts_do(capsys):
    labels = label_answers(["Which?"] * 3, ["B.", "C", "B"], ["B", "B", "tin"], "choice")
    assert labels == [False, True, None]
    assert "neither a letter nor the text" in capsys.readouterr().err


@pytest.mark.parametrize("choices", [METALS, ["tin"], [["tin", None]], "tin"])
def test_choices_must_be_a_list_for_each_row(choices):
    with pytest.raises(DataError, match="choices"):
        label_answers(["Which?"], ["B"], ["B"], "choice", choices=choices)
