import pytest

from probestack.final_answer import (
    THINKING_MARKERS,
    after_thinking,
    final_answer,
    final_answer_span,
    thinking_end,
)


@pytest.mark.parametrize("markers", THINKING_MARKERS, ids=lambda markers: markers.opening)
def test_thinking_is_not_part_of_the_answer(markers):
    unfinished = f"{markers.opening}So the answer is Lyon."
    thinking = unfinished + markers.lead_in + markers.closing
    assert thinking_end(f"{thinking}\nParis") == len(thinking)
    assert after_thinking(f"{thinking}\nParis".removeprefix(markers.opening)) == "Paris"
    assert final_answer_span(f"{thinking}\nParis") is None
    for cut_off in (unfinished, f"{thinking}Paris{unfinished}"):
        assert thinking_end(cut_off) is after_thinking(cut_off) is None
        assert final_answer_span(cut_off) is None


def test_the_wrapper_of_a_reply_is_left_out():
    response = "Hm.<|END_THINKING|><|START_RESPONSE|>Paris<|END_RESPONSE|>"
    assert final_answer(response) == "Paris"


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"I get \boxed{6}. No, that slipped a sign; it is $\boxed{\frac{9}{2}}$.", r"\frac{9}{2}"),
        (r"The final answer is $\boxed{\text{yes}}$", "yes"),
        (r"\boxed{\{1, 2\}}. So the answer is correct.", r"\{1, 2\}"),
        (r"\boxed{5} and then \boxed{6", "5"),
        (r"\boxed{1}. Or \boxed{2} and \boxed{3}.", r"\boxed{2} and \boxed{3}"),
        ("3 + 4 = 7\n#### 7", "7"),
        ("3 + 4 = 7 #### 1,007\nI hope that helps.", "1,007"),
        ("#### Step 1\nAdd.\n#### Final Answer\n\n7 pears", "7 pears"),
        ("<think>The answer is 3.</think>So the answer is 3.5. That took 2 steps.", "3.5"),
        ("The answer is C. Option B is a trap.", "C"),
        ("The answer is John F. Kennedy. Nixon lost.", "John F. Kennedy"),
        ("The answer is J. K. Rowling.", "J. K. Rowling"),
        ("Herons wade.\n\n**Final Answer:** No", "No"),
        ("It could. Answer: Yes", "Yes"),
        ('So, the answer is "Lyon".', "Lyon"),
        ("Final Answer: The final answer is $5$. I hope it is correct.", "5"),
        ("The answer is:\n\\[\nx + 2\n\\]\nDone.", "x + 2"),
        ("The answer is:\n- red\n- green\n\nBlue is not.", "- red\n- green"),
        ("<answer>Lyon</answer>", "Lyon"),
        ("Paris is large. Lyon is the correct answer.", "Lyon"),
        ("The answer is Lyon. The answer is not Paris.", "Lyon"),
        ("The answer is Lyon. One might think the answer is Paris.", "Lyon"),
        ("So the answer is no.\nQ: Next? So the answer is yes.", "no"),
        ("The answer is Paris. Wait, let me check. Yes.", "Paris"),
        ("Paris. Wait, no, Lyon", "Lyon"),
        ("Paris, no wait, it's Lyon.", "Lyon"),
        ("The answer is Paris. Actually, it's Lyon.", "Lyon"),
        ("Paris. Sorry, I meant Lyon.", "Lyon"),
        ("Paris... scratch that, Lyon. Actually, Nice.", "Nice"),
        ("Paris. No, Lyon.", "Lyon"),
        ("Paris wait no Lyon", "Lyon"),
        ("I first thought Paris, but it is Lyon.", "Lyon"),
        ("Paris. On reflection, Lyon.", "Lyon"),
        ("Paris or Lyon? I'll go with Lyon.", "Lyon"),
        ('{"answer": "Lyon", "why": "It is not near Paris."}', "Lyon"),
        ("The answer to whether they swim is no.", "no"),
        ("Paris. I hope the answer is of use. The answer is well known.", None),
        ("Paris. Actually, Lyon is smaller.", None),
        ("1912. Correction: 1913.", "1913"),
        ("所以答案是北京。", "北京"),
        ("Paris", None),
        ("Paris. Actually, it has been the capital for centuries.", None),
        ("No, it is Paris.", None),
        ("Paris. This is the correct answer.", None),
        ("The answer is complicated. Paris is the seat of government.", None),
        ("#### Step 1: add 3 and", None),
        ("So the answer is", None),
        ("I don't know what the answer is, sorry.", None),
    ],
)
def test_the_last_answer_that_is_given_counts(response, answer):
    span = final_answer_span(response)
    assert (span and response[slice(*span)]) == answer


@pytest.mark.parametrize("piece", ["\\boxed{", "the answer is ", "#### \n", " ", "\n", "<answer>"])
def test_degenerate_output_gives_no_answer(piece):
    assert final_answer_span(piece * 10_000) is None
