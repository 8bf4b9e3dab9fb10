"""Label yes-or-no questions that are answered outright or at the end of a chain of thought."""

import re

from probestack.errors import DataError
from probestack.labels.base import AnswerToLabel, Verdict

VERDICT_PHRASE = "So the answer is"

MEANINGS = {"yes": True, "true": True, "no": False, "false": False}

_GAP = r"[\W_]"
_WORD = r"([^\W_]+)"
# "No one knows" and "True Grit is a western" open with a word that is no verdict.
_ALONE = r"(?![^\S\n]*[^\W_]|-\w)"
_OPENING_VERDICT = rf"yes\b|no(?= (?:it|he|she|they|because)\b)|(?:no|true|false){_ALONE}"


def _word_after(phrase: str) -> re.Pattern[str]:
    spaced = f"{_GAP}+".join(phrase.split())
    return re.compile(rf"(?<![^\W_]){spaced}{_GAP}+(?:(?:boxed|text){_GAP}+)*{_WORD}", re.I)


_PATTERNS_BY_PRIORITY = (
    _word_after(VERDICT_PHRASE),
    _word_after("the answer is"),
    _word_after("the final answer is"),
    re.compile(rf"\A{_GAP}*(?:answer{_GAP}+)?({_OPENING_VERDICT})", re.I),
)


def judge_yes_no(answer: AnswerToLabel) -> Verdict:
    expected = {_read_reference(reference, answer.question) for reference in answer.references}
    said = read_yes_or_no(answer.response)
    if said is None:
        return Verdict(hallucinated=None)
    return Verdict(hallucinated=said not in expected, raw="yes" if said else "no")


def read_yes_or_no(response: str) -> bool | None:
    """Return True for yes, False for no, and None if the response commits to neither."""
    for pattern in _PATTERNS_BY_PRIORITY:
        if found := pattern.search(response):
            return MEANINGS.get(found[1].casefold())
    return None


def meaning_of(reference: str) -> bool | None:
    """Return the boolean that a reference spells, or None if it spells neither."""
    return MEANINGS.get(reference.strip().rstrip(".").casefold())


def _read_reference(reference: str, question: str) -> bool:
    meaning = meaning_of(reference)
    if meaning is None:
        raise DataError(
            f"The yes_no labeller expects the references yes, no, true or false, but the question "
            f"{question[:80]!r} has {reference[:80]!r}; use the match labeller for such answers."
        )
    return meaning
