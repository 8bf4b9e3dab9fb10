"""Tell whether a response commits to some of its words, or denies them or offers others too."""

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
_ASIDES = keys_of("of from with near like")
_CONTRASTS = keys_of("or but however although though actually either no wait")


def commits_to(wording: Wording, run: WordRun) -> bool:
    """Return whether a response neither denies a run nor offers another answer beside it."""
    # "Pluto is not a planet" answers a question that asks which one is not.
    is_rejected = wording.asked.isdisjoint(_NEGATIONS) and _REJECTION.match(
        wording.text, wording.offsets(run)[1]
    )
    return not (is_rejected or _is_negated(wording, run.start) or _has_rival(wording, run))


def _is_negated(wording: Wording, start: int) -> bool:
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


def _has_rival(wording: Wording, run: WordRun) -> bool:
    """Detect "Paris or Lyon", and a second name or number where a word such as "but" stands."""
    outside = wording.whole.indices() - run.indices()
    others = {n for n in wording.content(wording.whole) & outside if not _is_negated(wording, n)}
    kinds = {wording.kind(index) for index in wording.content(run)}
    # A percentage is how sure the writer is.
    alike = {n for n in others if wording.kind(n) in kinds and not wording.words[n].endswith("%")}
    if others & _joined(wording, run, "or") or alike & _joined(wording, run, "and"):
        return True
    rivals = set(filter(wording.is_name_or_number, alike & wording.new_content(wording.whole)))
    has_contrast = any(wording.keys[index] in _CONTRASTS for index in outside)
    # "It is Lyon, which is far from Paris" only refers to Paris.
    is_aside = min(rivals, default=run.start) < run.start and wording.keys[run.start - 1] in _ASIDES
    return is_aside or bool(rivals and has_contrast)


def _joined(wording: Wording, run: WordRun, connective: str) -> set[int]:
    """Return the nearest word on each side of a run, where a connective joins it on."""
    found = set()
    for side in reversed(range(run.start)), range(run.end, len(wording.words)):
        is_joined = False
        for index in side:
            is_joined |= wording.keys[index] == connective
            if wording.keys[index] not in {connective, *_BEFORE_AN_ALTERNATIVE}:
                found |= {index} if is_joined else set()
                break
    return found
