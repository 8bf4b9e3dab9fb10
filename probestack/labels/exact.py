"""Label by SQuAD's exact match, using Unicode's definitions of case and punctuation."""

import unicodedata

import regex

from probestack.labels.base import AnswerToLabel, Verdict

_PUNCTUATION = regex.compile(r"[\p{P}\p{Cf}$+<=>^`|~]")
_ARTICLES = frozenset({"a", "an", "the"})


def judge_exact(answer: AnswerToLabel) -> Verdict:
    """Call a response right if it equals a reference but for case, punctuation and articles."""
    # The whole reply is tried too, since a title such as "The Answer Is No" may look like a mark.
    forms = [normalise(answer.final), normalise(answer.reply)]
    for reference in answer.references:
        if normalise(reference) in filter(None, forms):
            return Verdict(hallucinated=False, raw=reference)
    return Verdict(hallucinated=True)


def normalise(text: str) -> list[str]:
    """Split text into words, without case, punctuation or articles."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    words = _PUNCTUATION.sub("", folded).split()
    # "The The" and "!!!" would otherwise become empty, and so equal each other.
    return [word for word in words if word not in _ARTICLES] or words or folded.split()
