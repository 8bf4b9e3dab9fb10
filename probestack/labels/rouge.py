"""Label a final answer by ROUGE as the literature defines it, flaws included."""

import re
from collections import Counter
from collections.abc import Callable

from probestack.labels.base import AnswerToLabel, Verdict

CORRECT_ABOVE = 0.3

_ASCII_WORD = re.compile("[a-z0-9]+")

Overlap = Callable[[list[str], list[str]], int]


def judge_rouge1(answer: AnswerToLabel) -> Verdict:
    """Call a response right if its ROUGE-1 F-measure with a reference is above 0.3."""
    return _judge(answer, shared_word_count)


def judge_rouge_l(answer: AnswerToLabel) -> Verdict:
    """Call a response right if its ROUGE-L F-measure with a reference is above 0.3."""
    return _judge(answer, common_subsequence_length)


def shared_word_count(response: list[str], reference: list[str]) -> int:
    return (Counter(response) & Counter(reference)).total()


def common_subsequence_length(response: list[str], reference: list[str]) -> int:
    lengths = [0] * (len(reference) + 1)
    for word in response:
        above = lengths.copy()
        for index, other in enumerate(reference):
            extended = above[index] + (word == other)
            lengths[index + 1] = max(extended, above[index + 1], lengths[index])
    return lengths[-1]


def _judge(answer: AnswerToLabel, overlap: Overlap) -> Verdict:
    response = _words(answer.final)
    scores = [_f_measure(response, _words(reference), overlap) for reference in answer.references]
    best = max(scores, default=0.0)
    return Verdict(hallucinated=best <= CORRECT_ABOVE, score=best)


def _f_measure(response: list[str], reference: list[str], overlap: Overlap) -> float:
    shared = overlap(response, reference)
    return 2 * shared / (len(response) + len(reference)) if shared else 0.0


def _words(text: str) -> list[str]:
    return _ASCII_WORD.findall(text.lower())
