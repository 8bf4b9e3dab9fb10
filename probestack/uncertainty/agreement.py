"""Compute SelfCheckGPT (Manakul et al., 2023) and self-consistency (Wang et al., 2023)."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Sequence

from probestack.labels.exact import normalise
from probestack.labels.maths.expressions import (
    concluding_expression,
    plain_number,
    stated_expression,
)
from probestack.labels.yes_no import read_yes_or_no
from probestack.methods.rules import sigmoid
from probestack.models.pair_classifier import Pair
from probestack.uncertainty.base import CONTRADICTION, ENTAILMENT, Question, Sample, ScoreContext

# The texts are quoted as JSON, so that an answer cannot pass for a line of the prompt.
SUPPORT_PROMPT = """\
Does the context support the sentence? Reply with one word, yes or no.

Context: {sample}
Sentence: {sentence}"""

# A sentence does not end after an initial, or after a title such as "Dr."
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!Mrs\.)(?<=[.!?])\s+|\n+|(?<=[。！？])"
)


def sentences(text: str) -> list[str]:
    """Split a text into sentences. An empty text gives one empty sentence."""
    return [part.strip() for part in _SENTENCE_END.split(text) if part.strip()] or [""]


def _sentence_pairs(question: Question) -> list[Pair]:
    """Pair each sentence of the main answer with each sample."""
    main, *samples = map(question.said_by, [question.main, *question.samples])
    return [(sentence, sample) for sentence in sentences(main) for sample in samples]


def selfcheck_nli(questions: Sequence[Question], context: ScoreContext) -> list[float]:
    """Average, over the pairs, the probability of contradiction rather than entailment."""
    margins = (
        logits[:, CONTRADICTION] - logits[:, ENTAILMENT]
        for logits in context.score_pairs(list(map(_sentence_pairs, questions)))
    )
    return [float(sigmoid(margin).mean()) for margin in margins]


def selfcheck_prompt(questions: Sequence[Question], context: ScoreContext) -> list[float]:
    """Return how often the judge denies that a sample supports a sentence of the main answer."""
    return [
        float(scores.mean())
        for scores in context.score_pairs(list(map(_sentence_pairs, questions)))
    ]


def support_prompt(pair: Pair) -> str:
    """Write the prompt that asks the judge whether a sample supports a sentence."""
    sentence, sample = (json.dumps(text, ensure_ascii=False) for text in pair)
    return SUPPORT_PROMPT.format(sentence=sentence, sample=sample)


def unsupported_score(reply: str | None) -> float:
    """Score the judge's reply: 1 for no, 0 for yes, and 0.5 for anything else."""
    word = re.match(r"\W*(yes|no)\b", (reply or "").lower())
    return 0.5 if word is None else float(word[1] == "no")


def self_consistency(questions: Sequence[Question], context: ScoreContext) -> list[float]:
    """Return the share of each question's samples that do not give its commonest answer."""
    return [
        disagreement([_vote(sample, question, context.task) for sample in question.samples])
        for question in questions
    ]


def _vote(sample: Sample, question: Question, task: str) -> Hashable:
    """Return the result of an answer, in a form that equal results share, or None."""
    text = sample.final
    match task:
        case "chain_of_thought":
            return read_yes_or_no(text)
        case "multiple_choice":
            return question.picks(sample) or None
        case "math":
            result = stated_expression(text) or concluding_expression(text, question.text)
            number = plain_number(result) if result else None
            return result if number is None else number
    return tuple(normalise(text)) or None


def disagreement(votes: Sequence[Hashable]) -> float:
    """Return the share of votes that are not for the commonest answer. None means no answer."""
    counts = Counter(vote for vote in votes if vote is not None)
    return 1 - max(counts.values(), default=0) / len(votes)
