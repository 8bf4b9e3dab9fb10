"""SelfCheckGPT (Manakul et al., 2023) and self-consistency (Wang et al., 2023)."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from probestack.labels.exact import normalise
from probestack.labels.yes_no import read_yes_or_no
from probestack.models.pair_classifier import Pair
from probestack.uncertainty.base import CONTRADICTION, ENTAILMENT, Question, ScoreContext

# The texts are quoted as JSON, so that an answer cannot pass for a line of the prompt.
SUPPORT_PROMPT = """\
Does the context support the sentence? Reply with one word, yes or no.

Context: {sample}
Sentence: {sentence}"""

# Not after an initial, or a title such as "Dr."
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!Mrs\.)(?<=[.!?])\s+|\n+|(?<=[。！？])"
)


def sentences(text: str) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(text) if part.strip()] or [""]


def _pairs(question: Question) -> list[Pair]:
    return [(said, s.final) for said in sentences(question.main.final) for s in question.samples]


def selfcheck_nli(questions: Sequence[Question], setting: ScoreContext) -> list[float]:
    margins = (
        logits[:, CONTRADICTION] - logits[:, ENTAILMENT]
        for logits in setting.ask(list(map(_pairs, questions)))
    )
    return [float(np.exp(-np.logaddexp(0, -margin)).mean()) for margin in margins]


def selfcheck_prompt(questions: Sequence[Question], setting: ScoreContext) -> list[float]:
    return [float(doubts.mean()) for doubts in setting.ask(list(map(_pairs, questions)))]


def support_prompt(pair: Pair) -> str:
    sentence, sample = (json.dumps(text, ensure_ascii=False) for text in pair)
    return SUPPORT_PROMPT.format(sentence=sentence, sample=sample)


def doubt_in(reply: str | None) -> float:
    said = re.match(r"\W*(yes|no)\b", (reply or "").lower())
    return 0.5 if said is None else float(said[1] == "no")


def self_consistency(questions: Sequence[Question], setting: ScoreContext) -> list[float]:
    def vote(text: str) -> Hashable:
        return read_yes_or_no(text) if setting.yes_or_no else tuple(normalise(text)) or None

    return [dissent([vote(sample.final) for sample in q.samples]) for q in questions]


def dissent(votes: Sequence[Hashable]) -> float:
    """The share that is not for the commonest answer. None is for no answer."""
    counts = Counter(vote for vote in votes if vote is not None)
    return 1 - max(counts.values(), default=0) / len(votes)
