import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from probestack.labels.answers import label_answers
from probestack.labels.base import AnswerToLabel
from probestack.labels.maths import labeller, verifier

QUESTION = "Ola has 3 bags of 6 pears and eats 4. How many are left?"

# (reference, right responses, wrong responses)
CASES = [
    ("14", ["14", "14.0", "$14", "14 pears", "fourteen", "x = 14", "**14**"], ["-14", "140", ""]),
    ("14", ["18 - 4 = 14", "3 x 6 = 18\n18 - 4 = 14 pears"], ["18 - 4 = 14. 14 - 4 = 10."]),
    ("14", ["So she has 14 pears left after eating 4."], ["So 14 - 4 leaves 10 pears."]),
    ("14", ["Thus, 14 pears are left in the 3 bags.\nI hope this helps!"], ["14 or 15", "many"]),
    ("14", ["The answer is 14, because 18 - 4 is that."], ["The answer is 10, not 14."]),
    ("14", ["The answer is 14!", "So 14 are left in the three bags."], ["The answer is not 14."]),
    ("120", [r"\boxed{5!}"], ["The answer is 5!"]),
    ("14", ["10. Wait, no, 18 - 4 = 14.", r"\boxed{14 \text{ pears}}"], ["14. Wait, no, 10"]),
    ("14", ["The answer is 3 * 6 - 4 = 14.", r"So it is \( 18 - 4 = 14 \) pears."], ["14x"]),
    ("14", ["We get\n\\[\n18 - 4 = 14\n\\]", "14 m", "14cm"], [r"\boxed{14} or \boxed{10}"]),
    ("14", ["14\n\nExplanation: 18 less 4.", "It is 14!", "If 4 go, 18 - 4 = 14 stay."], []),
    ("512", ["2^3^2"], []),
    ("1.5", ["1 1/2", "1½"], ["11/2"]),
    ("10", [], [r"\boxed{14} or \boxed{10}"]),
    ("3 * 6 = 18\n18 - 4 = 14\n#### 14", ["#### 14"], ["#### 18"]),
    ("-40", ["-$40", "−40", "negative 40", r"\boxed{-\$40}"], ["40"]),
    ("12500", [r"\boxed{12{,}500}", "$12,500.00", "12.5 thousand", "1.25e4"], ["12.5", "500"]),
    ("4,000,000", ["4e6", r"4 \times 10^6", "4 million", "4×10⁶"], ["4e5"]),
    ("3/8", [r"\frac{3}{8}", r"$\boxed{\dfrac38}$", "0.375", "⅜", "37.5%"], [r"\frac{8}{3}", "3"]),
    ("3/4", ["three quarters", "It is $\\frac{6}{8}$ of it."], ["0.7"]),
    ("9", ["3^2", r"\sqrt{81}"], ["2^9", r"\sqrt{9}", r"\frac{2}{9}"]),
    ("25", ["25%", "25 percent", r"25^\circ"], ["2.5"]),
    ("0.0000001", ["1e-7"], ["0.0000002"]),
    (r"2\sqrt{2}", [r"\sqrt{8}", "2√2", "sqrt(8)"], ["2"]),
    (r"\frac{\pi}{2}", ["pi/2", "π/2"], [r"\pi"]),
    ("x + 2", ["2 + x", "It is $x+2$."], ["x - 2", "2"]),
    ("x^2 + 2xy + y^2", ["(x + y)^2"], ["x^2 + y^2"]),
    ("y = 2x + 1", ["y = 1 + 2x"], ["y = 2x"]),
    ("(2, 5)", ["(2,5)", "They cross at (2, 5)."], ["(5, 2)"]),
    ("[0, 1)", ["$[0,1)$"], ["[0, 1]"]),
    ("2, 3", ["3 and 2", "x = 2 or x = 3", r"\boxed{2}, \boxed{3}"], ["3"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}"], ["2"]),
    (r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}", "Evelyn"], [r"Evelyn ran 2. \boxed{Carla}"]),
    ("n", [r"\boxed{n}"], [r"\boxed{m}"]),
]


def label(responses, reference):
    count = len(responses)
    return label_answers([QUESTION] * count, responses, [reference] * count, "math")


@pytest.mark.parametrize(("reference", "right", "wrong"), CASES)
def test_the_final_value_must_equal_the_reference(reference, right, wrong):
    labels = dict(zip(right + wrong, label(right + wrong, reference), strict=True))
    assert labels == dict.fromkeys(right, False) | dict.fromkeys(wrong, True)


def test_a_solution_that_breaks_off_has_no_verdict(capsys):
    responses = [
        "3 x 6 = 18. Then 18 -",
        "She has 18. She eats 4 of",
        "It is 18. Now we need to eat 4.",
    ]
    assert label([*responses, r"3 x 6 = 18, so \boxed{1"], "18") == [None] * 4
    assert "4 of 4 answers break off" in capsys.readouterr().err
    for response, hallucinated in [("3 x 6 = 18.", None), ("#### 18\nAnd then", False)]:
        answer = AnswerToLabel(QUESTION, response, ("18",), cut_off=True)
        assert labeller.judge_math(answer).hallucinated is hallucinated


def test_a_solution_that_the_model_ended_is_judged_without_a_full_stop():
    answer = AnswerToLabel(QUESTION, "She has 18. She is left with 14", ("14",), cut_off=False)
    assert labeller.judge_math(answer).hallucinated is False


def test_plain_numbers_are_compared_as_math_verify_compares_them():
    for reference, said in product(["7", "7.0", "-7", "0.7", "7,000", "7000"], repeat=2):
        assert labeller._equal(reference, said) == labeller._VERIFIER.equal(reference, said)


def test_the_time_limit_holds_off_the_main_thread(monkeypatch):
    monkeypatch.setattr(verifier, "CPU_SECONDS", 0.5)
    with ThreadPoolExecutor(1) as pool:
        labels = pool.submit(label, [r"\boxed{9^{9^{9^{9}}}}", r"\frac{28}{2}"], "14").result()
    assert labels == [None, False]


def test_a_response_is_never_run_as_code(tmp_path):
    code = f"open('{tmp_path}/ran', 'w')"
    responses = [code, rf"\boxed{{{code}}}", rf"\boxed{{1 + \text{{{code}}}}}", f"#### 1+{code}"]
    assert False not in label(responses, "1/7")
    assert not list(tmp_path.iterdir())


def test_gsm8k_solutions_have_their_own_result_and_none_of_their_steps(public_data):
    for line in (public_data / "gsm8k-test.jsonl").read_text().splitlines()[:200]:
        solution = json.loads(line)["answer"]
        result = solution.rpartition("#### ")[2].replace(",", "")
        steps = [
            step for step in re.findall(r"=([\d.]+)>>", solution) if float(step) != int(result)
        ]
        assert label([solution], result) == [False]
        assert label([solution], [*steps, int(result) + 1]) == [True]
