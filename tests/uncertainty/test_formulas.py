"""The scores on numbers that were worked out by hand from their papers' formulas."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack.errors import DataError
from probestack.labels.semantic_entropy import split_point
from probestack.uncertainty.agreement import sentences, unsupported_score
from probestack.uncertainty.base import Question, Sample, ScoreContext
from probestack.uncertainty.entropy import cluster
from probestack.uncertainty.registry import SCORES
from probestack.uncertainty.sar import without_each_token
from tests.support import plain_scores

CLASSES = "contradiction", "neutral", "entailment"


def sample(text, *chances):
    return Sample(text, text.split(), [-math.log(chance) for chance in chances])


def pair_scorer(helper, width):
    return lambda by_question: [
        np.array([helper(*pair) for pair in pairs], float).reshape(-1, width)
        for pairs in by_question
    ]


def score(name, samples, helper=None, width=1, choices=(), **setting):
    question = Question("Q", Sample("main"), samples, choices)
    (value,) = SCORES[name].score([question], ScoreContext(pair_scorer(helper, width), **setting))
    return pytest.approx(value, abs=1e-4)


def test_monte_carlo_entropy():
    assert score("MC-entropy", [sample("a", 0.4), sample("b", 0.2), sample("c", 0.1)]) == 1.6094
    assert score("MC-entropy", [sample("a b", 0.5, 0.25)]) == 2.0794
    assert score("LN-MC-entropy", [sample("a b", 0.5, 0.25)]) == 1.0397


@pytest.mark.parametrize(
    ("name", "value"), [("-kuhn", 1.4067), ("", 0.4101), ("-discrete", 0.6365)]
)
def test_semantic_entropy(name, value):
    def nli(first, second):
        return [0, 0, 1] if first.lower() == second.lower() else [1, 0, 0]

    samples = [sample("a", 0.4), sample("A", 0.2), sample("b", 0.1)]
    assert score(f"semantic-entropy{name}", samples, nli, width=3) == value


@given(
    st.lists(st.lists(st.sampled_from("abcd"), min_size=1, max_size=7), min_size=1, max_size=3),
    st.lists(st.sampled_from([0, 1, 2, 2]), min_size=16, max_size=16),
    st.sampled_from(["strict", "lenient", "uncontradicted"]),
)
def test_clusters_in_rounds_equal_those_of_all_pairs(answers, verdicts, rule):
    def nli(first, second):
        return np.eye(3)[verdicts[4 * "abcd".index(first) + "abcd".index(second)]]

    questions = [Question("", Sample(""), list(map(Sample, texts))) for texts in answers]
    found = cluster(questions, ScoreContext(pair_scorer(nli, 3), rule))
    for texts, ours in zip(answers, found, strict=True):
        plain = plain_scores.clusters(
            texts, lambda *p: dict(zip(CLASSES, nli(*p), strict=True)), rule
        )
        assert ours.tolist() == np.unique(plain, return_inverse=True)[1].tolist()


def test_the_three_sars():
    for similarity in 0.3, 1:
        assert score("TokenSAR", [sample("a b", 0.5, 0.25)], lambda *_, g=similarity: g) == 1.0397
    samples = [sample("a", 0.4), sample("b", 0.2), sample("c", 0.1)]
    assert score("SentSAR", samples, lambda *_: 0) == 1.6094
    for name in "SentSAR", "SAR":
        assert score(name, [sample("a", 0.5), sample("b", 0.25)], lambda *_: 0.5) == -5.1774


def test_a_long_answers_probability_does_not_underflow():
    samples = [Sample("a", ["a"], [2000]), Sample("b", ["b"], [2000])]
    assert score("SentSAR", samples, lambda *_: 0.5) == 2000 - math.log(501)


@pytest.mark.parametrize(
    ("text", "tokens", "rests"),
    [
        ("New York", [" New", " York"], ["York", "New"]),
        ("New York", ["New", "York"], ["York", "New"]),
        ("aha ha", [" a", "ha", " ha"], ["ha ha", "a ha", "aha"]),
        ("5%", [" 5", "%\nQ"], ["%", "5"]),
        ("Maß 3", ["Ma", "\ufffd", "\ufffd", " 3"], ["ß 3", "Ma3", "Ma3", "Maß"]),
        ("東", ["\ufffd", "\ufffd"], ["", ""]),
        ("", [], []),
        ("a日b", ["a", "", "", "日", "b"], ["日b", "ab", "ab", "ab", "a日"]),
    ],
)
def test_each_token_is_taken_out_of_the_text(text, tokens, rests):
    assert without_each_token(Sample(text, tokens)) == rests


def test_selfcheck():
    for neutral in -3, 9:
        assert score("selfcheck-nli", [Sample("a")], lambda *_, z=neutral: [2, z, 0], 3) == 0.8808
    replies = list(map(Sample, ["Yes", "No", "Maybe"]))
    assert score("selfcheck-prompt", replies, lambda _, reply: unsupported_score(reply)) == 0.5
    assert list(map(unsupported_score, [" **no**", "yes.", "Nobody", None])) == [1, 0, 0.5, 0.5]
    text = "Dr. J. K. Rowling wrote it. It cost 3.5 pounds!\nReally"
    assert sentences(text) == ["Dr. J. K. Rowling wrote it.", "It cost 3.5 pounds!", "Really"]


def test_self_consistency():
    chains = [
        Sample(f"{n} is odd. So the answer is {w}.") for n, w in enumerate(["yes", "no", "yes"])
    ]
    assert score("self-consistency", chains, task="chain_of_thought") == 1 / 3
    assert score("self-consistency", [Sample("Hm"), Sample("Hm")], task="chain_of_thought") == 1
    picks = list(map(Sample, ["B", "It is tin.", "B. tin", "A"]))
    assert score("self-consistency", picks, choices=("oak", "tin"), task="multiple_choice") == 0.25
    solutions = [r"2 + 3 = \boxed{5}", "So the answer is 5.0.", "The answer is -5.", "It is 0.5."]
    assert score("self-consistency", list(map(Sample, solutions)), task="math") == 0.5
    short = ["<think>Rome?</think> The Hague", "hague.", "Delft", ""]
    assert score("self-consistency", list(map(Sample, short))) == 0.5


def test_high_and_low_entropy():
    entropies = np.array([0, 0.1, 1.0, 1.2])
    assert (entropies >= split_point(entropies)).tolist() == [False, False, True, True]
    for same in np.zeros(3), np.ones(3), np.empty(0):
        with pytest.raises(DataError, match="do not differ"):
            split_point(same)


def test_a_helper_model_is_given_the_choice_and_not_its_letter():
    seen = set()

    def nli(first, second):
        seen.update([first, second])
        return [1, 0, 0]

    picks = list(map(Sample, ["B", "B. tin", "A", "The answer is (A)."]))
    assert score("semantic-entropy-discrete", picks, nli, 3, ("oak", "tin")) == math.log(2)
    assert seen == {"Q oak", "Q tin"}
