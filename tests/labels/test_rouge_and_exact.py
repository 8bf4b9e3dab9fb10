from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack.labels.answers import apply_labeller, prepare_labeller
from probestack.labels.base import AnswerToLabel
from probestack.labels.rouge import common_subsequence_length


def judge(labeller, response, *references):
    return apply_labeller(
        [AnswerToLabel("What is it?", response, references)], prepare_labeller(labeller)
    )[0]


@pytest.mark.parametrize(
    ("labeller", "response", "reference", "score", "hallucinated"),
    [
        ("rouge1", "the city of Paris", "Paris", 0.4, False),
        ("rouge1", "it is the city of Paris", "Paris", 2 / 7, True),
        ("rouge1", "a b c d e f g h i j", "a b c k l m n o p q", 0.3, True),
        ("rouge1", "cats", "cat", 0, True),
        ("rouge1", "go go go", "go", 0.5, False),
        ("rouge1", "d c b a", "a b c d", 1, False),
        ("rougeL", "d c b a", "a b c d", 0.25, True),
    ],
)
def test_rouge_follows_the_definition(labeller, response, reference, score, hallucinated):
    verdict = judge(labeller, response, "unrelated", reference)
    assert (verdict.score, verdict.hallucinated) == (pytest.approx(score), hallucinated)


@pytest.mark.parametrize(
    ("response", "reference"),
    [("Москва", "Москва"), ("北京", "北京"), ("I am sure that it is the city of Paris", "Paris")],
)
def test_match_lacks_the_faults_that_rouge_keeps(response, reference):
    assert judge("rouge1", response, reference).hallucinated
    assert judge("rougeL", response, reference).hallucinated
    assert not judge("match", response, reference).hallucinated


WORDS = st.lists(st.sampled_from("abc"), max_size=6)


@given(WORDS, WORDS)
def test_common_subsequence_equals_a_search_of_all_subsequences(first, second):
    def subsequences(words):
        return {part for size in range(len(words) + 1) for part in combinations(words, size)}

    longest = max(map(len, subsequences(first) & subsequences(second)))
    assert common_subsequence_length(first, second) == longest


@pytest.mark.parametrize(
    ("response", "reference", "hallucinated"),
    [
        ("The  Beatles!", "beatles", False),
        ("«МОСКВА»", "Москва", False),
        ("Ｐａｒｉｓ。", "Paris", False),
        ("the the", "The The", False),
        ("a", "The", True),
        ("It is Paris", "Paris", True),
        ("南京", "北京", True),
        ("🚂", "🚁", True),
    ],
)
def test_exact_is_equality_after_normalising(response, reference, hallucinated):
    assert judge("exact", response, reference).hallucinated is hallucinated
