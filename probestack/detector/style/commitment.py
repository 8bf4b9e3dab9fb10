"""Tell whether a response commits to some of its words, or denies them or offers a choice."""

import re

from probestack.detector.style.wording import MINOR_WORDS, Wording, WordRun
from probestack.labels.matching.vocabulary import ARTICLES, NEGATIONS, keys_of

_LONGEST_NEGATION = 6
_REJECTION = re.compile(
    r"\W{0,2}(?:is|was|are|were|would)(?: be)?(?:n['’]t| not| never| wrong| incorrect| false)\b"
    r"|\W{0,2}[?.,;] (?:no|nope|wrong)(?:[.,!;]|$)",
    re.IGNORECASE,
)

_NEGATIONS = NEGATIONS | keys_of("don't doesn't didn't wouldn't couldn't except instead")
_CARRY_NEGATION = (MINOR_WORDS - keys_of("but and")) | keys_of("think believe say called really")
_BEFORE_AN_ALTERNATIVE = ARTICLES | keys_of("maybe perhaps possibly probably else rather even also")


def commits_to(wording: Wording, run: WordRun) -> bool:
    """Return whether a response neither denies a run nor offers an alternative to it."""
    # "Pluto is not a planet" answers a question that asks which one is not.
    is_rejected = wording.asked.isdisjoint(_NEGATIONS) and _REJECTION.match(
        wording.text, wording.offsets(run)[1]
    )
    return not (is_rejected or is_negated(wording, run.start) or _has_alternative(wording, run))


def is_negated(wording: Wording, start: int) -> bool:
    """Return whether the words before an index deny what starts there."""
    for index in reversed(range(max(0, start - _LONGEST_NEGATION), start)):
        key, earlier = wording.keys[index], wording.keys[max(0, index - 2) : index]
        if wording.gap(index + 1).strip(" \"'“‘"):
            return False
        if key == "but":
            return any(word.startswith("any") for word in earlier[-1:])  # "Anywhere but Paris"
        if key in _NEGATIONS:
            return earlier != ["none", "other"]
        if key not in _CARRY_NEGATION:
            return False
    return False


def _has_alternative(wording: Wording, run: WordRun) -> bool:
    """Detect "Paris or maybe Lyon", but not "Paris, or so I believe"."""
    for side in reversed(range(run.start)), range(run.end, len(wording.words)):
        keys = [wording.keys[n] for n in side if wording.keys[n] not in _BEFORE_AN_ALTERNATIVE]
        if len(keys) > 1 and keys[0] == "or" and keys[1] not in MINOR_WORDS:
            return True
    return False
